"""The evaluation report: metrics with their split, image count, protocol and baseline."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from data.common.files import write_json


@dataclass(frozen=True)
class LabelScores:
    """The metrics of one class or predicate, which has `count` instances in the ground truth."""

    count: int
    metrics: dict[str, float]
    baseline: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """`metrics` and `baseline` map names to fractions. The baseline does not use pixels.

    `per_class` and `per_predicate` contain the labels that occur in the ground truth, by name.
    """

    split: str
    images: int
    protocol: str
    metrics: dict[str, float]
    baseline: dict[str, float] = field(default_factory=dict)
    per_class: dict[str, LabelScores] = field(default_factory=dict, repr=False)
    per_predicate: dict[str, LabelScores] = field(default_factory=dict, repr=False)

    @property
    def heading(self) -> str:
        return f"{self.split}, {self.images:,} images. {self.protocol}"

    def __str__(self) -> str:
        name_width = max(map(len, ["metric", *self.metrics]))
        lines = [
            self.heading,
            f"{'metric':{name_width}}   model{'  baseline' if self.baseline else ''}",
        ]
        for name, value in self.metrics.items():
            baseline = f"{self.baseline[name]:10.4f}" if name in self.baseline else ""
            lines.append(f"{name:{name_width}}{value:8.4f}{baseline}")
        return "\n".join(lines)

    def print_and_save(self, output_path: Path | None) -> None:
        """Prints the table, and writes it as JSON unless `output_path` is None."""
        print(self)
        if output_path:
            write_json(output_path, asdict(self))

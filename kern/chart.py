"""Draws a bar chart of per-predicate recall."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from data.common.files import IMAGE_CREATOR, write_file_atomically

_MAX_PREDICATES = 100


def draw_recalls(
    path: Path, title: str, systems: dict[str, dict[int, float]], predicate_names: Sequence[str]
) -> None:
    """Writes a PNG file, with the predicates in descending order of the first system's recall.

    `systems` maps the names of two systems to their recall by predicate id.
    """
    all_recalls = list(systems.values())
    predicate_ids = sorted(
        all_recalls[0], key=lambda predicate_id: [recalls[predicate_id] for recalls in all_recalls]
    )[-_MAX_PREDICATES:]
    row_count = len(predicate_ids)
    figure = Figure((7, 1.2 + 0.2 * row_count), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(row_count)
    for (system_name, recalls), offset in zip(systems.items(), (0.2, -0.2), strict=True):
        bar_lengths = [recalls[predicate_id] for predicate_id in predicate_ids]
        axes.barh(positions + offset, bar_lengths, 0.4, label=system_name)
    tick_labels = [predicate_names[predicate_id][:40] for predicate_id in predicate_ids]
    axes.set_yticks(positions, tick_labels, parse_math=False)
    axes.set(xlabel="R@50 with the graph constraint", xlim=(0, 1), ylim=(-0.6, row_count - 0.4))
    axes.set_title(title, parse_math=False)
    axes.legend(loc="lower right")
    with write_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", metadata={"Software": IMAGE_CREATOR})

"""`python -m experiments.finetuning --datasets DIRECTORY`"""

import dataclasses
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from data.common.flags import REQUIRED, Flags, flag
from data.errors import InputError
from data.store import FILE_NAME, Store, write_store
from dsr.evaluate import evaluate
from dsr.finetune import finetune
from dsr.finetuning.options import FinetuneOptions
from experiments.datasets import prepare_dataset
from visrel.metrics.report import Report
from visrel.startup import run_model_command

_VAL_IMAGE_COUNT, _TEST_IMAGE_COUNT = 30, 80
# These are also in the training split of VRD photos, which the pretrained run learned from.
_PRETRAINING_IMAGES = "COCO_train2014_000000003236.jpg", "COCO_train2014_000000006253.jpg"


@dataclass(frozen=True, kw_only=True)
class CurveOptions(Flags):
    datasets: Path = flag(REQUIRED, "the directory of source data; see docs/finetuning.md")
    work_dir: Path = flag(Path("runs/reproduce"), "the output directory for prepared data and runs")
    image_counts: tuple[NonNegativeInt, ...] = flag(
        (0, 25, 50, 100, 198), "the numbers of training images"
    )
    seeds: tuple[NonNegativeInt, ...] = flag((1, 2, 3), "the random seeds")


def measure_curve(**flags: Any) -> str:
    """Fine-tunes on V-COCO photos, and prints the test score by the number of training images.

    Takes the fields of `CurveOptions`. Finished runs are reused. Returns the Markdown table.
    """
    options = CurveOptions.of(**flags)
    from dsr.finetuning.validation import METRIC

    rows = [["Training images", "Fine-tuned", "From scratch", "Triplet counts"], ["---"] * 4]
    for image_count in options.image_counts:
        if not image_count:
            score = _evaluate_starting_run(options).metrics[METRIC]
            rows.append(["0", _format_scores([score]), "", ""])
            continue
        finetuned_reports, scratch_reports = (
            [
                _train_and_evaluate(options, image_count, seed, from_scratch)
                for seed in options.seeds
            ]
            for from_scratch in (False, True)
        )
        columns = (
            [report.metrics[METRIC] for report in finetuned_reports],
            [report.metrics[METRIC] for report in scratch_reports],
            [report.baseline[METRIC] for report in finetuned_reports],
        )
        rows.append([str(image_count), *map(_format_scores, columns)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (options.work_dir / "finetuning.md").write_text(table, encoding="utf-8")
    print("", table, sep="\n")
    return table


def prepare_splits(options: CurveOptions, image_count: int) -> Path:
    """Writes a data set with the first `image_count` images, in order of name, as `train`."""
    source_directory = prepare_dataset("v-coco-photos", options.datasets, options.work_dir)
    store = Store(source_directory / "train")
    indices = sorted(range(len(store)), key=lambda index: store[index].name)
    indices = [index for index in indices if store[index].name not in _PRETRAINING_IMAGES]
    val_start = len(indices) - _VAL_IMAGE_COUNT - _TEST_IMAGE_COUNT
    if image_count > val_start:
        raise InputError(f"--image-counts {image_count} exceeds the {val_start} training images.")
    directory = source_directory.with_name(f"v-coco-{image_count}")
    split_indices = {
        "train": indices[:image_count],
        "val": indices[val_start:-_TEST_IMAGE_COUNT],
        "test": indices[-_TEST_IMAGE_COUNT:],
    }
    for split, subset in split_indices.items():
        if subset and not (directory / split / FILE_NAME).exists():
            entries = ((store[index], store.read_encoded_image(index)) for index in subset)
            write_store(directory / split, store.vocabulary, entries)
    return directory


def _get_cache_directory(options: CurveOptions) -> Path:
    """All data sets share it, so that their equal `val` and `test` splits are encoded once."""
    return options.work_dir / "finetuning" / "cache"


def _evaluate_starting_run(options: CurveOptions) -> Report:
    from dsr.finetuning import initialization, stages, validation
    from visrel.inference.evaluation import run_evaluation_loop

    directory = prepare_splits(options, 0)
    # The starting weights depend only on the names in this split, and not on its annotations.
    val_split, test_split = Store(directory / "val"), Store(directory / "test")
    finetune_options = FinetuneOptions(
        data_dir=directory, save_dir=options.work_dir, cache_dir=_get_cache_directory(options)
    )
    source = stages.load_source_run(finetune_options)
    run_options = dataclasses.replace(
        stages.create_predicate_options(finetune_options, source),
        num_predicates=len(val_split.vocabulary.predicates),
    )
    run = initialization.create_starting_run(source, run_options, val_split)
    evaluator = validation.RelationshipEvaluator(run, test_split)
    return run_evaluation_loop(evaluator, test_split)


def _train_and_evaluate(
    options: CurveOptions, image_count: int, seed: int, from_scratch: bool
) -> Report:
    directory, cache_directory = prepare_splits(options, image_count), _get_cache_directory(options)
    name = f"{'scratch' if from_scratch else 'pretrained'}-{image_count}-{seed}"
    run_directory = options.work_dir / "finetuning" / name
    finetune(
        data_dir=directory,
        save_dir=run_directory,
        cache_dir=cache_directory,
        seed=seed,
        from_scratch=from_scratch,
    )
    return evaluate(
        model_checkpoint=run_directory,
        data_dir=directory / "test",
        k=1,
        precision="float32",  # As in training, and in the row for the starting point.
        cache=True,
        cache_dir=cache_directory,
    )


def _format_scores(scores: list[float]) -> str:
    deviation = f" ± {100 * statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{100 * statistics.fmean(scores):.1f}{deviation}"


if __name__ == "__main__":
    run_model_command(measure_curve, CurveOptions)

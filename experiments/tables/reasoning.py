"""The tables of Iterative Visual Reasoning."""

from dataclasses import replace

from experiments.tables.definitions import (
    BFLOAT16,
    OFFICIAL_PRIORS,
    SEEDS,
    Row,
    Table,
    TrainedRun,
    define_recipe_table,
)

_REGION_METRICS = "class_ap", "class_ac", "instance_ap", "instance_ac"
_GAIN_METRICS = "base/class_ap", "class_ap", "class_ap_gain", "base/instance_ac", "instance_ac"

_PHOTO_FLAGS = {"recipe": "cpu", **OFFICIAL_PRIORS}
# On the validation split, the baseline scores higher with less dropout and more epochs.
_PHOTO_BASELINE_FLAGS = _PHOTO_FLAGS | {"form": "baseline", "dropout": 0.2, "epochs": 8}
# 50 validation images are too few to select an epoch.
_PHOTO_CHECKPOINT = "latest.safetensors"

_SCORES_PACKAGE = "experiments.region_scores"
_SCORES_FLAGS: dict[str, object] = {"recipe": "cpu"}
# On the validation split, 600 images overfit with the recipe's 1,000 steps.
_SMALL_SUBSET_FLAGS = _SCORES_FLAGS | {"train_images": 600, "steps": 300}
_SCORES_ABLATIONS = {
    "local": _SCORES_FLAGS | {"form": "local"},
    "global": _SCORES_FLAGS | {"form": "global"},
    "full": _SCORES_FLAGS,
    "full, `--no-residual`": _SCORES_FLAGS | {"residual": False},
    # For a single region, the class nodes would cost time and return only its own features.
    "full, each box alone": _SCORES_FLAGS | {"isolate": True, "semantic_path": False},
}


def _define_reasoning_context_table(dataset: str) -> Table:
    rows = [
        Row(form, {"recipe": "shapes", "form": form}) for form in ("baseline", "local", "global")
    ]
    return Table("reasoning", dataset, _REGION_METRICS, rows)


def _define_reasoning_ablation_table() -> Table:
    rows = [
        Row("baseline", _PHOTO_BASELINE_FLAGS, seeds=SEEDS),
        Row("local", _PHOTO_FLAGS | {"form": "local"}),
        Row("global", _PHOTO_FLAGS | {"form": "global"}),
        Row("full", _PHOTO_FLAGS, seeds=SEEDS),
        Row("full, `--votes 0`", _PHOTO_FLAGS | {"votes": 0}),
        Row("baseline, half the boxes", _PHOTO_BASELINE_FLAGS, {"missing": 0.5}, SEEDS),
        Row("full, half the boxes", _PHOTO_FLAGS, {"missing": 0.5}, SEEDS),
        Row("full, scored in bfloat16", _PHOTO_FLAGS, BFLOAT16, SEEDS),
    ]
    rows = [replace(row, stage=_PHOTO_CHECKPOINT) for row in rows]
    return Table("reasoning", "vrd-photos", _REGION_METRICS, rows)


def _define_simulated_table() -> Table:
    rows = [Row(label, flags, seeds=SEEDS) for label, flags in _SCORES_ABLATIONS.items()]
    return Table(_SCORES_PACKAGE, "vrd-official", _GAIN_METRICS, rows)


def _define_learning_curve_table() -> Table:
    points = [
        ("vrd-official", 600, _SMALL_SUBSET_FLAGS),
        ("vrd-official", 3_600, _SCORES_FLAGS),
        ("vg-sample", 600, _SMALL_SUBSET_FLAGS),
        ("vg-sample", 3_060, _SCORES_FLAGS),
        ("hico-det", 600, _SMALL_SUBSET_FLAGS),
        ("hico-det", 3_400, _SCORES_FLAGS | {"train_images": 3_400}),
        ("hico-det", 33_869, _SCORES_FLAGS | {"steps": 2_100}),
    ]
    rows = [
        Row(f"{dataset}, {image_count:,} images", flags, seeds=SEEDS, dataset=dataset)
        for dataset, image_count, flags in points
    ]
    return Table(_SCORES_PACKAGE, None, _GAIN_METRICS, rows)


def _define_transfer_table() -> Table:
    """Applies the runs of the simulated tables to the scores of a classifier of real pixels."""
    classifier = TrainedRun("reasoning", "vrd-photos", _PHOTO_BASELINE_FLAGS, _PHOTO_CHECKPOINT)
    ablations = _SCORES_ABLATIONS | {"full, 600 annotated images": _SMALL_SUBSET_FLAGS}
    rows = [
        Row(label, flags, {"classifier": classifier}, SEEDS, train_dataset="vrd-official")
        for label, flags in ablations.items()
    ]
    return Table(_SCORES_PACKAGE, "vrd-photos", _GAIN_METRICS, rows)


TABLES = {
    "reasoning-near": _define_reasoning_context_table("near-context"),
    "reasoning-far": _define_reasoning_context_table("far-context"),
    "reasoning-photos": _define_reasoning_ablation_table(),
    "reasoning-simulated": _define_simulated_table(),
    "reasoning-curve": _define_learning_curve_table(),
    "reasoning-transfer": _define_transfer_table(),
    "reasoning-best": Table(
        "reasoning",
        "vrd-photos",
        _REGION_METRICS,
        [Row("`best`", {"recipe": "best", **OFFICIAL_PRIORS})],
    ),
} | {
    f"paper-reasoning-{recipe}": define_recipe_table("reasoning", None, _REGION_METRICS, recipe)
    for recipe in ("ade20k", "visual-genome", "coco")
}

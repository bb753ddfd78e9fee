"""The tables of KERN and its detector."""

from experiments.tables.definitions import (
    NO_VALIDATION,
    SEEDS,
    FlagValues,
    Row,
    Table,
    define_debias_table,
    define_recipe_table,
)

_SCENE_GRAPH_METRICS = tuple(
    f"{mode}/{metric}@50" for mode in ("predcls", "sgcls", "sgdet") for metric in ("R", "mR")
)
_PREDCLS_METRICS = "predcls/R@20", "predcls/R@50", "predcls/mR@50", "predcls/zR@50"
_BOXES_ONLY = {"recipe": "boxes-only", **NO_VALIDATION}


def _define_prior_table() -> Table:
    priors: dict[str, FlagValues] = {
        "counted prior": {},
        "uniform prior": {"use_rel_knowledge": False},
        "no prior": {"use_ggnn_rel": False},
    }
    schedules: dict[str, FlagValues] = {
        "vrd-official": {},
        "vg-sample": {},
        # HICO-DET has ten times as many images, with fewer pairs each.
        "hico-det": {"epochs": 1, "batch_size": 32, "lr": 5e-4},
    }
    rows = [
        Row(
            f"{dataset}: {label}",
            {"recipe": "routing", **NO_VALIDATION, **schedule, **prior},
            seeds=SEEDS,
            dataset=dataset,
        )
        for dataset, schedule in schedules.items()
        for label, prior in priors.items()
    ]
    return Table("kern", None, _PREDCLS_METRICS, rows)


TABLES = {
    "kern-prior": _define_prior_table(),
    "kern-official": Table(
        "kern",
        "vrd-official",
        _PREDCLS_METRICS,
        [
            Row("`boxes-only`", _BOXES_ONLY, seeds=SEEDS),
            Row("uniform prior", _BOXES_ONLY | {"use_rel_knowledge": False}, seeds=SEEDS),
        ],
    ),
    "kern-debias": define_debias_table("kern", _BOXES_ONLY, (0, 0.25, 0.5, 0.75)),
    "detector-shapes": define_recipe_table("visrel.detector", "shapes", ("mAP@0.5",), "shapes"),
    "kern-shapes": define_recipe_table("kern", "shapes", _SCENE_GRAPH_METRICS, "shapes"),
    "kern-photos": define_recipe_table("kern", "vrd-photos", _SCENE_GRAPH_METRICS, "cpu"),
    "kern-best": define_recipe_table("kern", "vrd-photos", _SCENE_GRAPH_METRICS, "best"),
    "paper-kern-visual-genome": define_recipe_table(
        "kern", None, _SCENE_GRAPH_METRICS, "visual-genome"
    ),
}

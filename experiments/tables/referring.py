"""The tables of Referring Relationships."""

from experiments.tables.definitions import (
    BFLOAT16,
    OFFICIAL_PRIORS,
    Row,
    Table,
    define_recipe_table,
)

_IOU_METRICS = "subject_iou_0.5", "object_iou_0.5"


def _define_referring_table(dataset: str, recipe: str, min_iterations: int) -> Table:
    recipe_flags = {"recipe": recipe}
    rows = [Row(model, recipe_flags | {"model": model}) for model in ("co-occurrence", "vrd")]
    rows.append(
        Row("statistical shift", recipe_flags | {"model": "statistical-shift", "iterations": 1})
    )
    rows += [
        Row(f"SSAS, T={count}", recipe_flags | {"iterations": count})
        for count in range(min_iterations, 4)
    ]
    rows += [
        Row(f"SSAS with discovery, {label}", recipe_flags | {"discovery": True}, prefix=prefix)
        for label, prefix in {
            "full query": "",
            "no subject": "no_subject/",
            "no object": "no_object/",
            "neither": "no_entities/",
        }.items()
    ]
    return Table("referring_relationships", dataset, _IOU_METRICS, rows)


def _define_referring_best_table() -> Table:
    best_flags = {"recipe": "best", **OFFICIAL_PRIORS}
    rows = [
        Row("`best`, with official positions", best_flags),
        Row("positions from the 600 images", {"recipe": "best"}),
        Row("no IoU loss", best_flags | {"loss_func": "weighted"}),
        Row("no high-resolution features", best_flags | {"input_dim": 196, "feature_pool": 1}),
        Row("ResNet-50", best_flags | {"cnn": "resnet", "input_dim": 224, "feature_pool": 1}),
    ]
    rows.append(Row("`best`, scored in bfloat16", best_flags, BFLOAT16))
    return Table("referring_relationships", "vrd-photos", _IOU_METRICS, rows)


TABLES = {
    "referring-shapes": _define_referring_table("shapes", "shapes", 0),
    "referring-photos": _define_referring_table("vrd-photos", "cpu", 1),
    "referring-best": _define_referring_best_table(),
} | {
    f"paper-referring-{recipe}": define_recipe_table(
        "referring_relationships", None, _IOU_METRICS, recipe
    )
    for recipe in ("vrd", "clevr", "visual-genome")
}

"""The tables of Deep Structural Ranking."""

from experiments.tables.definitions import (
    NO_VALIDATION,
    SEEDS,
    FlagValues,
    Row,
    SourceFile,
    Table,
    define_debias_table,
    define_recipe_table,
)

_PREDICATE_METRICS = "predicate/R@50", "predicate/R@100", "predicate/zR@50", "predicate_k1/R@50"
_RELATIONSHIP_METRICS = (
    "relationship/R@50",
    "relationship/R@100",
    "relationship/zR@50",
    "phrase/R@50",
)
_WORD2VEC = {"class_vectors": SourceFile("vrd-dsr/params_emb.pkl"), "vector_dim": 300}
_PROPOSALS = {"detections": SourceFile("vrd-dsr/proposal.pkl")}
_BOXES_ONLY = {"recipe": "boxes-only", **NO_VALIDATION}
_BEST = {"recipe": "best", **NO_VALIDATION}


def _define_dsr_official_table() -> Table:
    rows = [
        Row("`boxes-only`", _BOXES_ONLY, _PROPOSALS, SEEDS),
        Row("`boxes-only`, word2vec", _BOXES_ONLY | _WORD2VEC, _PROPOSALS),
        Row("`best`", _BEST, _PROPOSALS, SEEDS),
        Row("`best-relationship`", {"recipe": "best-relationship", **NO_VALIDATION}, _PROPOSALS),
    ]
    return Table("dsr", "vrd-official", _PREDICATE_METRICS + _RELATIONSHIP_METRICS, rows)


def _define_dsr_cue_table() -> Table:
    # The relatedness network does not affect the predicate metrics.
    flags = {**_BOXES_ONLY, "relatedness": False}
    ablations: dict[str, FlagValues] = {
        "no prior in the margin": {"prior_margin": 0},
        "cross-entropy": {"loss": "sigmoid", "initial_score": -4},
        "semantic cue alone": {"loc_type": 0},
        "spatial cue alone": {"use_obj": False},
    }
    rows = [Row("ranking loss, both cues", _BOXES_ONLY, _PROPOSALS, SEEDS)]
    rows += [Row(label, {**flags, **changes}, seeds=SEEDS) for label, changes in ablations.items()]
    return Table("dsr", "vrd-official", _PREDICATE_METRICS, rows)


def _define_dsr_ablation_table() -> Table:
    ablations: dict[str, dict[str, object]] = {
        "all cues": {},
        "no pixels": {"pixels": False},
        "pixels alone": {"loc_type": 0, "use_obj": False},
    }
    rows = [
        Row(label, {"recipe": "cpu", **flags}, seeds=SEEDS) for label, flags in ablations.items()
    ]
    return Table("dsr", "vrd-photos", _PREDICATE_METRICS, rows)


TABLES = {
    "dsr-official": _define_dsr_official_table(),
    "dsr-cues": _define_dsr_cue_table(),
    "dsr-debias": define_debias_table("dsr", _BEST, (0, 0.25, 0.5, 0.75)),
    "dsr-photos": _define_dsr_ablation_table(),
} | {
    f"paper-dsr-{recipe}": define_recipe_table("dsr", None, _PREDICATE_METRICS, recipe)
    for recipe in ("vrd", "visual-genome")
}

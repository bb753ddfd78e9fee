"""Connects DSR's functions to the shared training and inference code."""

from dsr import batches, model, priors, ranker, scoring
from dsr.config import Options
from visrel.model_definition import ModelDefinition

PAPER = ModelDefinition(
    name="dsr",
    options=Options,
    build_model=lambda options, _: model.build_model(options),
    count_priors=priors.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=scoring.RankingEvaluator,
    draw_sample_predictions=ranker.draw_sample_predictions,
    build_predictor=ranker.build_predictor,
    build_signatures=ranker.build_signatures,
    validation_overrides={"mirror": False, "extra_data_dirs": ()},
)

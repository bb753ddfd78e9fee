"""The `ModelDefinition` that connects this package to the shared training and inference code."""

from reasoning import batches, knowledge, model, namer, scoring
from reasoning.config import Options
from visrel.model_definition import ModelDefinition

PAPER = ModelDefinition(
    name="reasoning",
    options=Options,
    build_model=model.build_model,
    count_priors=knowledge.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=scoring.RegionEvaluator,
    draw_sample_predictions=namer.draw_sample_predictions,
    build_predictor=namer.build_predictor,
    build_signatures=namer.build_signatures,
    validation_overrides={"mirror": False},
)

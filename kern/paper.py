"""Connects KERN's functions to the shared training and inference code."""

from kern import batches, grapher, knowledge, model, scoring
from kern.config import Options
from visrel.model_definition import ModelDefinition

PAPER = ModelDefinition(
    name="kern",
    options=Options,
    build_model=model.build_model,
    count_priors=knowledge.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=scoring.SceneGraphEvaluator,
    draw_sample_predictions=grapher.draw_sample_predictions,
    build_predictor=grapher.build_predictor,
    build_signatures=grapher.build_signatures,
    validation_overrides={"mirror": False},
)

"""The model definition that the shared training and inference code uses."""

from referring_relationships import batches, locator, model, priors, scoring
from referring_relationships.config import Options
from visrel.model_definition import ModelDefinition

PAPER = ModelDefinition(
    name="referring_relationships",
    options=Options,
    build_model=model.build_model,
    count_priors=priors.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=scoring.HeatmapEvaluator,
    draw_sample_predictions=locator.draw_sample_predictions,
    build_predictor=locator.build_predictor,
    build_signatures=locator.build_signatures,
    validation_overrides={"mirror": False, "train_steps_per_epoch": -1},
)

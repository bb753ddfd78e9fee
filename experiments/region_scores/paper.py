"""The `ModelDefinition` of this experiment. It supports only training and evaluation."""

import dataclasses
from typing import cast

from experiments.region_scores import batches, model, scoring
from experiments.region_scores.config import Options
from reasoning import paper
from visrel.model_definition import ModelDefinition

PAPER = dataclasses.replace(
    cast(ModelDefinition[Options], paper.PAPER),
    name="region_scores",
    options=Options,
    build_model=model.build_model,
    count_priors=batches.count_priors,
    build_training_task=batches.build_training_task,
    create_evaluator=scoring.GainEvaluator,
    draw_sample_predictions=lambda run, store: [],
    validation_overrides={"mirror": False, "train_images": None},
)

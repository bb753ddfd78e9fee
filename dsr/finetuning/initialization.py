"""Builds the starting models of fine-tuning from the weights of the source run."""

import dataclasses

import keras
import numpy as np

from data.store import Store
from data.vocabulary import LabelMap
from dsr.config import Options
from dsr.paper import PAPER
from dsr.priors import count_priors
from visrel import checkpoint
from visrel.cache import FeatureCache
from visrel.knowledge.nearest_names import NameMatches, find_nearest_names
from visrel.model_definition import Run
from visrel.training.building import build_initial_model

_MIN_SIMILARITY = 0.01


def describe_matches(source_predicates: LabelMap, predicates: LabelMap) -> str:
    """Lists the source predicate that initializes each of the new `predicates`."""
    source_ids = find_nearest_names(predicates, source_predicates).ids
    lines = [
        f"  {name!r} starts from {source_predicates[source_id]!r}"
        for name, source_id in zip(predicates, source_ids, strict=True)
        if source_predicates.find_id(name) is None
    ]
    return "\n".join([f"{len(lines)} of {len(predicates)} predicates are new.", *lines])


def _select_predicate_weights(
    weights: dict[str, np.ndarray], matches: NameMatches
) -> dict[str, np.ndarray]:
    """Returns `weights` with one column of the score layer for each of `matches`."""
    # Scaling the odds by the similarity ranks the closer name first if two share a column.
    offsets = np.log(np.maximum(matches.similarities, _MIN_SIMILARITY))
    return weights | {
        "score/kernel": weights["score/kernel"][:, matches.ids],
        "score/bias": weights["score/bias"][matches.ids] + offsets,
    }


def copy_predicate_network(source: Run[Options], model: keras.Model, predicates: LabelMap) -> None:
    """Assigns the weights of `source` to `model`, whose outputs are `predicates`."""
    variables = checkpoint.get_model_variables(source.model)
    weights = _select_predicate_weights(
        {name: variable.numpy() for name, variable in variables.items()},
        find_nearest_names(predicates, source.vocabulary.predicates),
    )
    for name, variable in checkpoint.get_model_variables(model).items():
        variable.assign(weights[name])


def create_starting_run(
    source: Run[Options], options: Options, train_split: Store, from_scratch: bool = False
) -> Run[Options]:
    """Returns `source` with the vocabulary of `train_split`, before any training step.

    With `from_scratch`, its predicate network has the initial weights for `options.seed`.
    """
    # The adapter comes from `source`, because `options.adapter` has not been trained yet.
    priors = source.priors | count_priors(
        dataclasses.replace(options, open_vocabulary=False), train_split
    )
    keras.utils.set_random_seed(options.seed)
    model = build_initial_model(PAPER, options, priors)
    if not from_scratch:
        copy_predicate_network(source, model, train_split.vocabulary.predicates)
    cache = FeatureCache(options.cache_dir) if options.cache else None
    return Run(options, train_split.vocabulary, priors, model, cache)

"""Loads the predicate network of an open-vocabulary Referring Relationships or DSR run."""

from pathlib import Path

import keras
from keras import layers, ops

from data.errors import InputError
from referring_relationships.config import Options
from visrel import checkpoint
from visrel.layers.pair_geometry import EXTENDED_GEOMETRY_DIM
from visrel.layers.precision import should_quantize
from visrel.model_definition import Run
from visrel.options import CountingOptions, InferencePrecision
from visrel.run_folder import find_checkpoint
from visrel.startup import require_default_keras_config

# A Referring Relationships run has none of these flags, and always has this architecture.
_REQUIRED_DSR_OPTIONS = {"pixels": False, "loc_type": 3, "use_obj": True, "fusion_layers": 1}


def _build_predicate_network(vector_dim: int, hidden_dim: int, predicate_count: int) -> keras.Model:
    """Builds the network with the layer names of both packages' checkpoints.

    Inputs:
        geometry: `(num_pairs, 45)`, from `compute_extended_geometry`.
        name_vectors: `(num_name_pairs, 2 * vector_dim)`. Many box pairs have the same two names.
        name_indices: `(num_pairs,)` rows of `name_vectors`.

    The output is `(num_pairs, num_predicates)` logits.
    """
    inputs = {
        "geometry": keras.Input((EXTENDED_GEOMETRY_DIM,), name="geometry"),
        "name_vectors": keras.Input((2 * vector_dim,), name="name_vectors"),
        "name_indices": keras.Input((), dtype="int32", name="name_indices"),
    }
    location = layers.Dense(hidden_dim, "relu", name="location")(inputs["geometry"])
    semantic = layers.Dense(hidden_dim, "relu", name="semantic")(inputs["name_vectors"])
    cues = ops.concatenate([location, ops.take(semantic, inputs["name_indices"], axis=0)], axis=1)
    fused = layers.Dense(hidden_dim, "relu", name="fusion")(cues)
    return keras.Model(inputs, layers.Dense(predicate_count, name="score")(fused))


def load_search_run(
    model_checkpoint: Path | None, precision: InferencePrecision | None = None
) -> Run[CountingOptions]:
    """Returns a run whose model is the predicate network alone. None selects the pretrained run."""
    directory, manifest, path = find_checkpoint(Options.resolve_run_path(model_checkpoint))
    stored = manifest.options
    if not (
        manifest.paper in ("referring_relationships", "dsr")
        and stored.get("open_vocabulary")
        and all(stored.get(name, value) == value for name, value in _REQUIRED_DSR_OPTIONS.items())
    ):
        raise InputError(
            f"{directory.path} cannot be used for search. Expected a Referring Relationships or "
            "DSR run with the architecture of --recipe pretrained, such as a fine-tuned one."
        )
    require_default_keras_config()
    priors = directory.read_priors()
    with checkpoint.open_checkpoint(path) as file:
        model = _build_predicate_network(
            priors["class_vectors"].shape[1],
            len(file.get_tensor("fusion/bias")),
            len(manifest.predicates),
        )
        file.assign_variables(checkpoint.get_model_variables(model))
    options = CountingOptions.of(
        open_vocabulary=True,
        precision=stored["precision"] if precision in (None, "int8") else precision,
    )
    is_quantized = should_quantize(precision, options.precision)
    return Run(
        options, manifest.vocabulary, priors, model, checkpoint_path=path, is_quantized=is_quantized
    )

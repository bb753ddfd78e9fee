"""Upgrades the options in `run.json` to the current set of flags.

A run stores every flag that affects its result. A flag that is added later must declare the
`legacy_value` that reproduces the earlier behavior, and a flag that is deleted must be listed in
`TrainOptions.removed_flags`. A stored run therefore never depends on a current default.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from data.errors import InputError, format_truncated_list
from visrel.options import TrainOptions


def upgrade_stored_options(
    options_type: type[TrainOptions], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a value for each non-local field of `options_type`, and no other entry."""
    fields = [
        field for field in dataclasses.fields(options_type) if not field.metadata.get("local")
    ]
    legacy_values = {
        field.name: field.metadata["legacy_value"]
        for field in fields
        if "legacy_value" in field.metadata
    }
    values = legacy_values | {
        name: value for name, value in stored.items() if name not in options_type.removed_flags
    }
    field_names = {field.name for field in fields}
    if unknown_names := sorted(values.keys() - field_names):
        raise InputError(
            f"The option {format_truncated_list(unknown_names)} is unknown. If a newer visrel "
            "wrote this run, upgrade visrel to read it."
        )
    if missing_names := sorted(field_names - values.keys()):
        raise InputError(f"The option {format_truncated_list(missing_names)} is missing.")
    return values


def encode_options(options: TrainOptions) -> dict[str, Any]:
    """Returns a JSON form of `options` with their type, for the config of a Keras object."""
    return {"type": _get_type_name(type(options)), "values": options.serialize_options()}


def decode_options(config: Mapping[str, Any]) -> Any:
    """Inverts `encode_options`. It imports nothing, so the type must already be defined."""
    options_types = [TrainOptions]
    for options_type in options_types:
        if _get_type_name(options_type) == config["type"]:
            return options_type.of(**upgrade_stored_options(options_type, config["values"]))
        options_types.extend(options_type.__subclasses__())
    raise InputError(f"Import the package of {config['type']} before loading this model.")


def _get_type_name(options_type: type[TrainOptions]) -> str:
    return f"{options_type.__module__}.{options_type.__qualname__}"

"""Reads files that list class or predicate names in id order."""

import re
from pathlib import Path

from data.common.files import read_json, read_text
from data.errors import InputError, prefix_errors
from data.vocabulary import LabelMap, normalize_name


def read_names(path: Path, label_type: str) -> LabelMap:
    """Reads a JSON list, or a text file with one name per line."""
    if path.suffix.lower() == ".json":
        raw_names = read_json(path, list[str], f"a list of {label_type} names")
    else:
        raw_names = read_text(path).rstrip().splitlines()
    names = [normalize_name(name) for name in raw_names]
    if not names:
        raise InputError(f"{path} lists no {label_type} names.")
    if not all(names):
        raise InputError(
            f"{path}: entry {names.index('') + 1} is blank, so the following ids are ambiguous."
        )
    with prefix_errors(path):
        return LabelMap(names, label_type)


def resolve_label_id(label: int | str, label_map: LabelMap) -> int:
    """Returns the id of `label`, which is a name in `label_map` or a 0-based index into it."""
    if isinstance(label, str):
        if label_map.find_id(label) is not None or not re.fullmatch(r"\d{1,18}", label.strip()):
            return label_map.get_id(label)
        label = int(label.strip())
    if not 0 <= label < len(label_map):
        raise InputError(
            f"The {label_map.label_type} id {label} is not between 0 and {len(label_map) - 1}."
        )
    return label

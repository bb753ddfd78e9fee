"""Class and predicate names, and their integer ids."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from data.errors import InputError, format_suggestions


def normalize_name(name: str) -> str:
    """Returns the stored form of `name`: collapsed whitespace and Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def canonicalize_name(name: str) -> str:
    """Returns the comparison key of `name`: normalized and lowercase."""
    return normalize_name(name.lower())


def extract_words(name: str) -> str:
    """Returns the lowercase text to embed: "traffic light" for `traffic_light.n.01`."""
    return re.sub(r"\.[nvasr]\.\d+$", "", canonicalize_name(name)).replace("_", " ")


class LabelMap(tuple[str, ...]):
    """Names in id order. There is no background entry."""

    label_type: str
    _ids: dict[str, int]

    def __new__(cls, names: Iterable[str], label_type: str = "name") -> LabelMap:
        self = super().__new__(cls, names)
        self.label_type = label_type
        self._ids = {}
        for index, name in enumerate(self):
            if self._ids.setdefault(canonicalize_name(name), index) != index:
                raise InputError(f"The {label_type} {name!r} is listed twice.")
        return self

    @classmethod
    def from_distinct(cls, names: Iterable[str], label_type: str) -> LabelMap:
        """Normalizes `names`, and drops blank ones and repetitions."""
        distinct_names: dict[str, str] = {}
        for name in filter(None, map(normalize_name, names)):
            distinct_names.setdefault(canonicalize_name(name), name)
        return cls(distinct_names.values(), label_type)

    def find_id(self, name: str) -> int | None:
        return self._ids.get(canonicalize_name(name))

    def find_ids(self, names: Iterable[str]) -> np.ndarray:
        """Returns int32 ids, with -1 for an unknown name."""
        return np.array([self._ids.get(canonicalize_name(name), -1) for name in names], np.int32)

    def get_id(self, name: str) -> int:
        index = self.find_id(name)
        if index is None:
            suggestions = format_suggestions(canonicalize_name(name), self._ids)
            raise InputError(f"Unknown {self.label_type} {name!r}. {suggestions}")
        return index

    def get_ids(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self.get_id(name) for name in names], np.int32)


class Vocabulary(NamedTuple):
    objects: LabelMap
    predicates: LabelMap

    @classmethod
    def from_names(cls, objects: Iterable[str], predicates: Iterable[str]) -> Vocabulary:
        return cls(LabelMap(objects, "class"), LabelMap(predicates, "predicate"))

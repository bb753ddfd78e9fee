"""Converts the category lists of a COCO file to class and predicate names."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

from data.errors import InputError
from data.formats import BACKGROUND, Id
from data.vocabulary import LabelMap, canonicalize_name, normalize_name


class Category(TypedDict):
    id: Id
    name: str
    supercategory: NotRequired[object]


class CategoryLabels(NamedTuple):
    """The labels that a category list defines.

    Attributes:
        label_ids: the index in `names` of each category id.
        merge_notices: one sentence for each name that several categories have.
    """

    names: LabelMap
    label_ids: dict[Id, int]
    merge_notices: list[str]


def index_by_id[T: Mapping[str, object]](records: Sequence[T], record_type: str) -> dict[Id, T]:
    records_by_id: dict[Id, T] = {}
    for record in records:
        if records_by_id.setdefault(str(record["id"]), record) is not record:
            raise InputError(f"The {record_type} id {record['id']} is used twice.")
    return records_by_id


def assign_ids_to_names(categories: object) -> object:
    """Converts a list of names to categories. As in SGG-Benchmark, an id is an index from 0."""
    if isinstance(categories, list) and all(isinstance(name, str) for name in categories):
        return [Category(id=index, name=name) for index, name in enumerate(categories)]
    return categories


def drop_root_categories(categories: list[Category], used_ids: Container[Id]) -> list[Category]:
    """Drops the categories that have no box and no parent, and only group other categories.

    Roboflow adds such a category to every export.
    """

    def is_root(category: Category) -> bool:
        return (
            category["id"] not in used_ids
            and category.get("supercategory") in (None, "", "none")
            and category["name"] in parent_names
        )

    parent_names = {
        name for entry in categories if isinstance(name := entry.get("supercategory"), str)
    }
    return [category for category in categories if not is_root(category)]


def build_category_labels(categories: list[Category], label_type: str) -> CategoryLabels:
    """Categories whose names are equal, ignoring letter case, share one label id."""
    names_by_id = {
        category_id: normalize_name(category["name"])
        for category_id, category in index_by_id(categories, label_type).items()
        if category["name"] != BACKGROUND
    }
    ids_by_key = defaultdict(list)
    for category_id, name in names_by_id.items():
        if not name:
            raise InputError(f"The {label_type} with the id {category_id} has a blank name.")
        ids_by_key[canonicalize_name(name)].append(category_id)
    names = LabelMap((names_by_id[ids[-1]] for ids in ids_by_key.values()), label_type)
    merge_notices = [
        f"The ids {', '.join(map(str, ids))} are merged into the {label_type} {name!r}, because "
        "their names are equal, ignoring letter case. Rename them to keep them separate."
        for name, ids in zip(names, ids_by_key.values(), strict=True)
        if len(ids) > 1
    ]
    label_ids = {category_id: names.get_id(name) for category_id, name in names_by_id.items()}
    return CategoryLabels(names, label_ids, merge_notices)

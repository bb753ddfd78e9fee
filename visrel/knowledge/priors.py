"""Co-occurrence counts from a dataset's annotations."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from data.errors import InputError
from data.scene import Scene
from data.store import Store
from data.vocabulary import Vocabulary
from visrel.knowledge.pair_table import PairTable

if TYPE_CHECKING:  # `visrel.recall` uses this module without TensorFlow.
    from visrel.model_definition import Run

MAX_TABLE_CELLS = 200_000_000
MAX_CLASSES = 10_000


def remap_scenes(store: Store, vocabulary: Vocabulary) -> Iterator[Scene]:
    """Yields the scenes with the ids of `vocabulary`, without annotations that it cannot label."""
    class_ids, predicate_ids = (
        target.find_ids(source) for source, target in zip(store.vocabulary, vocabulary, strict=True)
    )
    if (class_ids < 0).all():
        raise InputError(f"{store.directory} has no class name in common with the other dataset.")
    for scene in store:
        relations = scene.relations.copy()
        relations[:, 1] = predicate_ids[relations[:, 1]]
        labels = class_ids[scene.labels]
        scene = replace(scene, labels=labels, relations=relations[relations[:, 1] >= 0])
        yield scene.keep_boxes(labels >= 0) if (labels < 0).any() else scene


def get_knowledge_scenes(knowledge_directory: Path | None, train_store: Store) -> Iterable[Scene]:
    """Returns the scenes to count priors from: `knowledge_directory` if set, else `train_store`."""
    if knowledge_directory:
        return remap_scenes(Store(knowledge_directory), train_store.vocabulary)
    return train_store


def validate_table_size(vocabulary: Vocabulary) -> None:
    if not vocabulary.predicates:
        raise InputError("The dataset has no predicates.")
    if len(vocabulary.objects) > MAX_CLASSES:
        raise InputError(
            f"The dataset has {len(vocabulary.objects):,} classes. The limit is {MAX_CLASSES:,}."
        )


def count_triplets(scenes: Iterable[Scene], vocabulary: Vocabulary) -> PairTable:
    """Returns int32 counts, including duplicates, by subject class, object class and predicate."""
    validate_table_size(vocabulary)
    triplets = np.concatenate([np.empty((0, 3), np.int32), *(scene.triplets for scene in scenes)])
    return PairTable.from_counts(triplets, *map(len, vocabulary))


def compute_seen_triplets(
    knowledge_directory: Path | None, train_store: Store, extra_directories: Iterable[Path] = ()
) -> dict[str, np.ndarray]:
    """Returns Boolean tables of the triplets that are not zero-shot, to store with a run.

    `taught_triplets` is for validation. `seen_triplets` is for a test split, and also covers the
    images that were held out for validation. The split's zero-shot triplets are then the published
    ones, regardless of the held-out fraction.
    """
    vocabulary = train_store.vocabulary
    extra_stores = [Store(path) for path in (knowledge_directory, *extra_directories) if path]
    priors: dict[str, np.ndarray] = {}
    for name, store in {"taught": train_store, "seen": train_store.parent_split}.items():
        extra_scenes = (remap_scenes(extra_store, vocabulary) for extra_store in extra_stores)
        counts = count_triplets(itertools.chain(store, *extra_scenes), vocabulary)
        priors |= counts.with_rows(counts.rows > 0).to_priors(f"{name}_triplets")
    return priors


def get_seen_triplets(run: Run[Any], vocabulary: Vocabulary, is_validation: bool) -> PairTable:
    """Returns the `compute_seen_triplets` table for zero-shot recall, in `vocabulary`'s ids."""
    table = PairTable.from_priors(
        run.priors, "taught_triplets" if is_validation else "seen_triplets"
    )
    return align_triplet_table(table, run.vocabulary, vocabulary)


def compute_zero_shot_mask(table: PairTable, triplets: np.ndarray) -> np.ndarray:
    """Marks the `(num_triplets, 3)` triplets that are 0 in `table` (see `count_triplets`)."""
    return table[triplets[:, 0], triplets[:, 2], triplets[:, 1]] == 0


def align_triplet_table(table: PairTable, source: Vocabulary, target: Vocabulary) -> PairTable:
    """Reindexes a `count_triplets` table by name. Classes that `source` lacks get zeros."""
    if source == target:
        return table
    validate_table_size(target)
    table = table.select_classes(source.objects.find_ids(target.objects))
    return table.with_rows(table.rows[:, source.predicates.get_ids(target.predicates)])

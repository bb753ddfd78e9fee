"""Combines the annotations that the pretrained relationship models learn from.

All splits share one vocabulary. Only training annotations are read. V-COCO is left out, and so is
every image of VRD's official test split that is not in the training split of VRD photos.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from data.formats.names import read_names
from data.scene import Scene
from data.store import FILE_NAME, Store, write_store
from data.vocabulary import LabelMap, Vocabulary
from experiments.datasets import prepare_dataset
from visrel.options import ADAPTER_PACKAGE_DIRECTORY

EXTRA_SPLITS = ("vg-sample", "hico-det")

# Two boxes and their names are evidence for these. They are none for "wash" or "repair".
_ADDED_PREDICATES = (
    *("sit at", "read", "jump", "row", "pet", "hug", "type on", "swing", "catch", "throw", "cut"),
    *("cut with", "push", "drink with", "talk on", "walk on", "hang on", "stand in"),
)
_PREDICATE_ALIASES = {
    "have": "has",
    "have a": "has",
    "on a": "on",
    "be on": "on",
    "in a": "in",
    "be in": "in",
    "wear a": "wear",
    "on top of": "on the top of",
    "in front of": "in the front of",
    "inside of": "inside",
    "rid": "ride",
    "lay on": "lying on",
    "lie on": "lying on",
    "hang from": "hang on",
}
_CLASS_ALIASES = {
    "bicycle": "bike",
    "cell phone": "phone",
    "couch": "sofa",
    "dining table": "table",
    "sports ball": "ball",
    "jean": "jeans",
    "pant": "pants",
    "short": "shorts",
    "ski": "skis",
    "track": "train tracks",
}
# HICO-DET has ten times as many images as VRD, with few boxes each. A sample keeps epochs short.
_MAX_SCENES_PER_SPLIT = 12_000


def _apply_aliases(names: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    return [aliases.get(name, name) for name in names]


def _convert_scenes(store: Store, vocabulary: Vocabulary) -> list[Scene]:
    """Returns the scenes with `vocabulary`'s ids, without the predicates that it lacks."""
    classes, predicates = store.vocabulary
    class_ids = vocabulary.objects.get_ids(_apply_aliases(classes, _CLASS_ALIASES))
    predicate_ids = vocabulary.predicates.find_ids(_apply_aliases(predicates, _PREDICATE_ALIASES))
    scenes = []
    for index in np.sort(np.random.default_rng(0).permutation(len(store))[:_MAX_SCENES_PER_SPLIT]):
        scene = store[index]
        relations = scene.relations.copy()
        relations[:, 1] = predicate_ids[relations[:, 1]]
        relations = relations[relations[:, 1] >= 0]
        scenes.append(replace(scene, labels=class_ids[scene.labels], relations=relations))
    return scenes


def prepare_pretraining_data(source_directory: Path | None, work_directory: Path) -> Path:
    """Writes the splits `train` (VRD's annotations) and `EXTRA_SPLITS`. They have no pixels."""
    directory = work_directory / "datasets" / "pretraining"
    sources = {"train": ("vrd-official", "vrd-photos")} | {name: (name,) for name in EXTRA_SPLITS}
    stores = {
        split: [
            Store(prepare_dataset(name, source_directory, work_directory) / "train")
            for name in names
        ]
        for split, names in sources.items()
    }
    class_names = [
        name for group in stores.values() for store in group for name in store.vocabulary.objects
    ]
    class_names += read_names(ADAPTER_PACKAGE_DIRECTORY / "default_classes.txt", "class")
    vocabulary = Vocabulary.from_names(
        LabelMap.from_distinct(_apply_aliases(class_names, _CLASS_ALIASES), "class"),
        stores["train"][0].vocabulary.predicates + _ADDED_PREDICATES,
    )
    for split, group in stores.items():
        if not (directory / split / FILE_NAME).exists():
            scenes = (scene for store in group for scene in _convert_scenes(store, vocabulary))
            write_store(directory / split, vocabulary, ((scene, b"") for scene in scenes))
    return directory


def prepare_pretraining_images(source_directory: Path | None, work_directory: Path) -> Path:
    """Copies the `train` and `val` splits of VRD photos, with the added predicates listed."""
    source = prepare_dataset("vrd-photos", source_directory, work_directory)
    directory = work_directory / "datasets" / "pretraining-images"
    for split in ("train", "val"):
        if not (directory / split / FILE_NAME).exists():
            store = Store(source / split)
            classes, predicates = store.vocabulary
            entries = zip(store, map(store.read_encoded_image, range(len(store))), strict=True)
            vocabulary = Vocabulary.from_names(classes, predicates + _ADDED_PREDICATES)
            write_store(directory / split, vocabulary, entries)
    return directory

"""Prepares the data sets that the tables use, from the files as their authors publish them."""

from collections.abc import Mapping
from pathlib import Path

from data.errors import InputError
from data.prepare import prepare
from data.store import FILE_NAME

_SYNTHETIC_CONTEXTS = {"shapes": None, "near-context": "near", "far-context": "far"}


def _get_split_flags(name: str, source_directory: Path | None) -> dict[str, Mapping[str, object]]:
    """Returns the flags of `prepare` for each split of the data set `name`."""
    if name in _SYNTHETIC_CONTEXTS:
        flags = {"format": "shapes", "context": _SYNTHETIC_CONTEXTS[name]}
        return dict.fromkeys(("train", "val", "test"), flags)
    if not source_directory:
        raise InputError(f"This table uses {name}. Pass its source directory as --datasets.")
    if name in ("vg-sample", "hico-det"):
        return {
            split: {"format": "coco", "annotations": source_directory / name / f"{split}.json"}
            for split in ("train", "test")
        }
    if name == "v-coco-photos":
        directory = source_directory / "v-coco"
        paths = {"annotations": directory / "photos.json", "img_dir": directory / "photos"}
        return {"train": {"format": "coco", **paths}}
    vrd_directory = source_directory / "vrd"
    if name == "vrd-photos":
        common_flags = {"format": "vrd", "img_dir": vrd_directory / "photos"}
        return {
            split: common_flags | {"annotations": vrd_directory / f"photos_{split}.json"}
            for split in ("train", "val", "test")
        }
    return {
        split: {
            "format": "vrd",
            "annotations": vrd_directory / f"annotations_{split}.json",
            "image_metadata": vrd_directory / f"{split}_image_metadata.json",
        }
        for split in ("train", "test")
    }


def prepare_dataset(name: str, source_directory: Path | None, work_directory: Path) -> Path:
    """Prepares the missing splits of the data set `name`, and returns its directory."""
    dataset_directory = work_directory / "datasets" / name
    for split, flags in _get_split_flags(name, source_directory).items():
        if not (dataset_directory / split / FILE_NAME).exists():
            prepare(**flags, split=split, save_dir=dataset_directory)
    return dataset_directory

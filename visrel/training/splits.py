"""Opens the training and validation splits that the flags specify."""

import numpy as np

from data.errors import InputError
from data.holdout import select_holdout
from data.image_keys import compute_image_keys, count_shared_images
from data.store import FILE_NAME, Store
from data.subsets import select_scenes
from visrel.inference.evaluation import has_ground_truth, require_ground_truth
from visrel.options import TrainOptions
from visrel.run_folder import RunDirectory, find_checkpoint
from visrel.training.resuming import has_completed_epochs

MONITORED_SPLIT = "training images"
"""The name of a validation split that is only monitored, and does not select an epoch."""

_HELD_OUT_SPLIT = "held-out training images"
_REUSED_SPLIT = "the training split itself"
_MONITORED_TRAINING_IMAGE_COUNT = 200


def open_splits(options: TrainOptions) -> tuple[Store, Store]:
    """Returns the training and validation splits. The latter must contain ground truth."""
    train_split, val_split = _find_splits(options)
    require_ground_truth(val_split, options)
    return train_split, val_split


def collect_image_keys(options: TrainOptions, train_split: Store, val_split: Store) -> np.ndarray:
    """Returns the keys of the images that the run, or a run that it starts from, learns from.

    Raises:
        InputError: if the run would learn from images of `val_split`.
    """
    is_held_out = val_split.split not in (MONITORED_SPLIT, _REUSED_SPLIT)
    val_keys = compute_image_keys([val_split] if is_held_out else [])
    all_keys = []
    for store in (train_split, *map(Store, options.extra_input_splits)):
        all_keys.append(compute_image_keys([store]))
        # The user did not choose this partition, so duplicates across it are not an input error.
        if store is train_split and val_split.split == _HELD_OUT_SPLIT:
            continue
        if shared_count := count_shared_images(val_keys, all_keys[-1]):
            raise InputError(
                f"{shared_count:,} of the {len(val_split):,} validation images in "
                f"{val_split.directory} are also in {store.directory}, which the run learns from. "
                "Prepare splits that share no image, or train without a val split and with "
                "--val-percent 0."
            )
    all_keys += [find_checkpoint(source)[0].read_image_keys() for source in options.source_runs]
    return np.unique(np.concatenate(all_keys))


def _find_splits(options: TrainOptions) -> tuple[Store, Store]:
    """Without a validation split, `val_percent` of the training images are held out.

    If there are none to hold out, some training images are evaluated for monitoring.
    """
    root = options.data_dir
    train_directory, val_directory = options.train_data_dir, options.val_data_dir
    if root:
        train_directory = train_directory or (
            root if (root / FILE_NAME).exists() else root / "train"
        )
        if not val_directory and (root / "val" / FILE_NAME).exists():
            val_directory = root / "val"
    if not train_directory:
        raise InputError("--data-dir is required.")
    train_split = Store(train_directory)
    if val_directory:
        val_split = Store(val_directory).remap_labels(train_split.vocabulary)
        if val_directory.samefile(train_directory):
            val_split.split = _REUSED_SPLIT
        return train_split, val_split
    if val_indices := _select_validation_indices(options, train_split):
        train_indices = sorted(set(range(len(train_split))) - set(val_indices))
        return (
            select_scenes(train_split, train_indices),
            select_scenes(train_split, val_indices, _HELD_OUT_SPLIT),
        )
    return train_split, train_split.get_subset(0, _MONITORED_TRAINING_IMAGE_COUNT, MONITORED_SPLIT)


def _select_validation_indices(options: TrainOptions, store: Store) -> list[int]:
    if not options.val_percent:
        return []
    train_count = int(len(store) * (1 - options.val_percent))
    if not train_count:
        raise InputError(f"{store.directory} has too few images to hold some out for validation.")
    if _is_resuming_with(options, store.get_subset(0, train_count)):
        return list(range(train_count, len(store)))  # Version 0.1.0 always held out the last ones.
    indices = np.flatnonzero(select_holdout(store, options.val_percent)).tolist()
    return indices if has_ground_truth(map(store.__getitem__, indices), options) else []


def _is_resuming_with(options: TrainOptions, train_split: Store) -> bool:
    if options.overwrite or not options.save_dir:
        return False
    run_directory = RunDirectory(options.save_dir)
    return has_completed_epochs(run_directory) and run_directory.read_manifest().data[:1] == [
        train_split.fingerprint
    ]

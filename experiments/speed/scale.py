"""Benchmarks of `prepare`, and of an annotations-only pipeline at the size of Visual Genome."""

import functools
from pathlib import Path

import h5py
import numpy as np

from data import images
from data.common.files import write_json
from data.prepare import prepare
from data.scene import Scene
from experiments.speed.scenes import VOCABULARY, generate_jpeg, generate_scene
from experiments.speed.timing import Timing, time_call, time_subprocess

_VISUAL_GENOME_SCENE_COUNT = 108_000


def _write_vg_sgg(directory: Path, scenes: list[Scene]) -> Path:
    """Writes `scenes` in the VG-SGG format, with the last 10% as the test split."""
    directory.mkdir(exist_ok=True)
    class_ids, predicate_ids = (
        {name: index + 1 for index, name in enumerate(names)} for names in VOCABULARY
    )
    write_json(
        directory / "VG-SGG-dicts.json",
        {"label_to_idx": class_ids, "predicate_to_idx": predicate_ids},
    )
    write_json(
        directory / "image_data.json",
        [
            {"image_id": 10_000 + index, "width": scene.width, "height": scene.height}
            for index, scene in enumerate(scenes)
        ],
    )
    boxes = np.concatenate(
        [scene.boxes * 1024 / max(scene.width, scene.height) for scene in scenes]
    )
    relations = np.concatenate([scene.relations for scene in scenes])
    with h5py.File(directory / "VG-SGG.h5", "w") as file:
        for suffix, field_name in (("box", "boxes"), ("rel", "relations")):
            offsets = np.cumsum([0, *(len(getattr(scene, field_name)) for scene in scenes)])
            file[f"img_to_first_{suffix}"] = offsets[:-1]
            file[f"img_to_last_{suffix}"] = offsets[1:] - 1
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        file["boxes_1024"] = np.hstack([boxes[:, :2] + box_sizes / 2, box_sizes]).astype(np.int32)
        file["labels"] = np.concatenate([scene.labels for scene in scenes])[:, None] + 1
        first_box_indices = np.repeat(file["img_to_first_box"][:], np.diff(offsets))
        file["relationships"] = relations[:, ::2] + first_box_indices[:, None]
        file["predicates"] = relations[:, 1:2] + 1
        file["split"] = 2 * (np.arange(len(scenes)) >= 0.9 * len(scenes))
    return directory / "VG-SGG.h5"


def time_image_preparation(image_count: int, directory: Path) -> Timing:
    """Times `prepare` on JPEG files. The baseline only decodes the same files."""
    rng = np.random.default_rng(0)
    scenes = [generate_scene(rng, "") for _ in range(image_count)]
    annotations = _write_vg_sgg(directory, scenes)
    paths = [directory / f"{10_000 + index}.jpg" for index in range(image_count)]
    for path, scene in zip(paths, scenes, strict=True):
        path.write_bytes(generate_jpeg(rng, scene))
    flags = {"annotations": annotations, "img_dir": directory, "save_dir": directory / "prepared"}

    def prepare_splits() -> None:
        for split in ("train", "test"):
            prepare(format="vg-sgg", split=split, val_size=0, **flags)

    def decode_images() -> None:
        for path in paths:
            images.decode_image(path.read_bytes(), path)

    return Timing(time_call(prepare_splits), time_call(decode_images))


def _time_pipeline(scene_count: int, directory: Path) -> tuple[float, float]:
    """Returns the total seconds of five commands, and their peak memory in megabytes."""
    rng = np.random.default_rng(0)
    annotations = _write_vg_sgg(directory, [generate_scene(rng, "") for _ in range(scene_count)])
    prepare_flags = (
        *("--format", "vg-sgg", "--annotations", annotations),
        *("--val-size", scene_count // 100, "--save-dir", directory),
    )
    train_flags = (
        *("--recipe", "boxes-only", "--class-vectors", "random"),
        *("--batch-size", 64, "--epochs", 1),
    )
    run_directory = directory / "run"
    commands = [
        *(("data.prepare", *prepare_flags, "--split", split) for split in ("train", "val", "test")),
        ("dsr.train", *train_flags, "--data-dir", directory, "--save-dir", run_directory),
        ("dsr.evaluate", "--model-checkpoint", run_directory, "--data-dir", directory / "test"),
    ]
    seconds, megabytes = zip(
        *(time_subprocess("-m", *command) for command in commands), strict=True
    )
    return sum(seconds), max(megabytes)


def time_visual_genome_pipeline(directory: Path) -> Timing:
    """Times preparation, priors, one DSR epoch and evaluation, against 10% of the scenes."""
    seconds, megabytes = _time_pipeline(_VISUAL_GENOME_SCENE_COUNT, directory / "large")
    baseline_seconds, baseline_megabytes = _time_pipeline(
        _VISUAL_GENOME_SCENE_COUNT // 10, directory / "small"
    )
    return Timing(seconds, baseline_seconds, megabytes, baseline_megabytes)


TIMINGS = {
    "prepare-small": functools.partial(time_image_preparation, 20),
    "prepare-large": functools.partial(time_image_preparation, 400),
    "scale-108000": time_visual_genome_pipeline,
}

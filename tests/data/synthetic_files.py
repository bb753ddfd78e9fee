"""Writes the same synthetic scenes in each annotation format, so that one test covers all formats.

Each writer takes a directory and a list of `SyntheticScene`, and returns the `prepare` flags that
read the files that it wrote.
"""

import json
import pickle
from typing import NamedTuple
from urllib.parse import quote

import h5py
import numpy as np
from PIL import Image

from data.prepare import prepare
from data.store import Store

CLASSES = ["café", "horse", "person"]
PART_OF = "part of"
# At this width, VG-SGG's scaled box coordinates equal pixel coordinates.
IMAGE_SIZE = (1024, 48)


class SyntheticScene(NamedTuple):
    """The annotations of one synthetic image.

    Attributes:
        boxes: `[x1, y1, x2, y2]` lists.
        labels: indices into `CLASSES`.
        pairs: `(subject index, object index)` for each relation.
    """

    name: str
    boxes: list
    labels: list
    pairs: list
    size: tuple = IMAGE_SIZE

    def get_expected_triplets(self):
        """Returns the triplets that `get_stored_triplets` should return for this scene."""
        labeled_boxes = zip(self.labels, self.boxes, strict=True)
        entities = [(CLASSES[label], *box) for label, box in labeled_boxes]
        return sorted(
            (entities[subject_index], PART_OF, entities[object_index])
            for subject_index, object_index in self.pairs
        )


def get_stored_triplets(store, index):
    """Returns sorted `((class name, *box), predicate name, (class name, *box))` triplets."""
    scene, (classes, predicates) = store[index], store.vocabulary
    labeled_boxes = zip(scene.labels, scene.boxes.tolist(), strict=True)
    entities = [(classes[label], *box) for label, box in labeled_boxes]
    return sorted(
        (entities[subject_index], predicates[predicate_id], entities[object_index])
        for subject_index, predicate_id, object_index in scene.relations
    )


def build_default_scene(name="1.jpg"):
    return SyntheticScene(
        name, [[2, 4, 20, 30], [10, 6, 40, 44], [50, 2, 60, 8]], [0, 1, 2], [(0, 1)]
    )


def prepare_store(directory, split="train", **flags):
    """Prepares `split` in `directory / "set"`, and returns its store and its counts."""
    counts_by_split = prepare(save_dir=directory / "set", split=split, overwrite=True, **flags)
    return Store(directory / "set" / split), counts_by_split[split]


def write_json_file(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def edit_json_file(path, update_content):
    content = json.loads(path.read_bytes())
    update_content(content)
    write_json_file(path, content)


def write_image(path, image_size=IMAGE_SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", image_size, "red").save(path)


def _write_image_sizes(directory, scenes):
    sizes = {
        scene.name: dict(zip(("width", "height"), scene.size, strict=True)) for scene in scenes
    }
    return write_json_file(directory / "sizes.json", sizes)


def write_vrd(directory, scenes):
    def build_entity(scene, index):
        x1, y1, x2, y2 = scene.boxes[index]
        return {"category": scene.labels[index], "bbox": [y1, y2, x1, x2]}

    records = {
        scene.name: [
            {
                "subject": build_entity(scene, subject_index),
                "predicate": 0,
                "object": build_entity(scene, object_index),
            }
            for subject_index, object_index in scene.pairs
        ]
        for scene in scenes
    }
    write_json_file(directory / "objects.json", CLASSES)
    write_json_file(directory / "predicates.json", [PART_OF])
    path = write_json_file(directory / "vrd.json", records)
    sizes_path = _write_image_sizes(directory, scenes)
    return {"format": "vrd", "annotations": path, "image_metadata": sizes_path}


def build_dsr_record(scene):
    subject_indices, object_indices = np.reshape(scene.pairs, (-1, 2)).T
    return {
        "img_path": f"../data/{scene.name}",
        "boxes": np.array(scene.boxes),
        "classes": np.array(scene.labels),
        "ix1": subject_indices,
        "ix2": object_indices,
        "rel_classes": [[0]] * len(subject_indices),
    }


def write_dsr(directory, scenes):
    (directory / "obj.txt").write_text("\n".join(CLASSES) + "\n", encoding="utf-8")
    (directory / "rel.txt").write_text(PART_OF + "\n")
    path = directory / "test.pkl"
    path.write_bytes(pickle.dumps([None, *map(build_dsr_record, scenes)], 2))
    sizes_path = _write_image_sizes(directory, scenes)
    return {"format": "dsr", "annotations": path, "image_metadata": sizes_path}


def write_coco(directory, scenes):
    """The ids are non-contiguous and do not start at 0."""
    content = {
        "images": [],
        "categories": [{"id": 3 * label + 1, "name": name} for label, name in enumerate(CLASSES)],
        "annotations": [],
        "rel_categories": [{"id": 7, "name": PART_OF}],
        "rel_annotations": [],
    }
    for number, scene in enumerate(scenes, 1):
        image_id, first_annotation_id = 10 * number, 10_000 * number
        width, height = scene.size
        content["images"] += [
            {"id": image_id, "file_name": scene.name, "width": width, "height": height}
        ]
        content["annotations"] += [
            {
                "id": first_annotation_id + index,
                "image_id": image_id,
                "category_id": 3 * scene.labels[index] + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for index, (x1, y1, x2, y2) in enumerate(scene.boxes)
        ]
        content["rel_annotations"] += [
            {
                "image_id": image_id,
                "subject_id": first_annotation_id + subject_index,
                "predicate_id": 7,
                "object_id": first_annotation_id + object_index,
            }
            for subject_index, object_index in scene.pairs
        ]
    return {"format": "coco", "annotations": write_json_file(directory / "coco.json", content)}


def write_image_data(directory, scenes):
    records = [
        {"image_id": image_id, "url": scene.name, "width": scene.size[0], "height": scene.size[1]}
        for image_id, scene in enumerate(scenes, 5000)
    ]
    return write_json_file(directory / "image_data.json", records)


def write_visual_genome(directory, scenes):
    object_records, relationship_records = [], []
    for image_id, scene in enumerate(scenes, 5000):
        class_names = [CLASSES[label] for label in scene.labels]
        objects = [
            {"object_id": index, "x": x1, "y": y1, "w": x2 - x1, "h": y2 - y1}
            | {"names": [class_names[index]], "synsets": [f"{class_names[index]}.n.01"]}
            for index, (x1, y1, x2, y2) in enumerate(scene.boxes)
        ]
        relationships = [
            {"predicate": PART_OF, "synsets": ["be.v.01"]}
            | {"subject": objects[subject_index], "object": objects[object_index]}
            for subject_index, object_index in scene.pairs
        ]
        object_records.append({"image_id": image_id, "objects": objects})
        relationship_records.append({"image_id": image_id, "relationships": relationships})
    write_image_data(directory, scenes)
    write_json_file(directory / "relationships.json", relationship_records[::-1])
    path = write_json_file(directory / "objects.json", object_records)
    return {"format": "visual-genome", "annotations": path}


def write_vg_sgg(directory, scenes):
    """Box widths and heights must be even, so that the box centers are integers."""
    box_offsets = np.cumsum([0] + [len(scene.boxes) for scene in scenes])
    pair_offsets = np.cumsum([0] + [len(scene.pairs) for scene in scenes])
    boxes = np.concatenate([scene.boxes for scene in scenes])
    with h5py.File(directory / "VG-SGG.h5", "w") as file:
        file["split"] = np.zeros(len(scenes), int)
        for suffix, offsets in (("box", box_offsets), ("rel", pair_offsets)):
            file[f"img_to_first_{suffix}"] = offsets[:-1]
            file[f"img_to_last_{suffix}"] = offsets[1:] - 1
        file["boxes_1024"] = np.c_[(boxes[:, :2] + boxes[:, 2:]) // 2, boxes[:, 2:] - boxes[:, :2]]
        file["labels"] = np.concatenate([scene.labels for scene in scenes])[:, None] + 1
        file["predicates"] = np.ones((pair_offsets[-1], 1), int)
        file["relationships"] = np.concatenate(
            [
                np.add(scene.pairs, offset)
                for scene, offset in zip(scenes, box_offsets, strict=False)
            ]
        )
    class_ids = {name: class_id for class_id, name in enumerate(CLASSES, 1)}
    dicts = {"label_to_idx": class_ids, "predicate_to_idx": {PART_OF: 1}}
    write_json_file(directory / "VG-SGG-dicts.json", dicts)
    write_image_data(directory, scenes)
    return {"format": "vg-sgg", "annotations": directory / "VG-SGG.h5", "val_size": 0}


def write_ade20k(directory, scenes):
    """Writes the 2021 format. A polygon cannot encode an inverted box, so it becomes empty."""
    (directory / "ade").mkdir(exist_ok=True)
    for scene_index, scene in enumerate(scenes):
        objects = [
            {
                "id": 2 * index,
                "raw_name": CLASSES[scene.labels[index]],
                "hypernym": [],
                "polygon": {"x": [x1, max(x1, x2), x1], "y": [y1, y1, max(y1, y2)]},
                "parts": {
                    "ispartof": [2 * parent for child, parent in scene.pairs if child == index]
                },
            }
            for index, (x1, y1, x2, y2) in enumerate(scene.boxes)
        ]
        annotation = {"filename": scene.name, "imsize": [*scene.size[::-1], 3], "object": objects}
        write_json_file(directory / f"ade/{scene_index:04}.json", {"annotation": annotation})
    return {"format": "ade20k", "annotations": directory / "ade"}


def write_label_studio(directory, scenes):
    tasks = []
    for scene in scenes:
        width, height = scene.size
        results = [
            {
                "id": f"region{index}",
                "type": "rectanglelabels",
                "original_width": width,
                "original_height": height,
                "value": {
                    "x": 100 * x1 / width,
                    "y": 100 * y1 / height,
                    "width": 100 * (x2 - x1) / width,
                    "height": 100 * (y2 - y1) / height,
                    "rectanglelabels": [CLASSES[scene.labels[index]]],
                },
            }
            for index, (x1, y1, x2, y2) in enumerate(scene.boxes)
        ]
        results += [
            {"type": "relation", "direction": "right", "labels": [PART_OF]}
            | {"from_id": f"region{subject_index}", "to_id": f"region{object_index}"}
            for subject_index, object_index in scene.pairs
        ]
        url = f"/data/local-files/?d={quote(scene.name)}"
        tasks.append({"data": {"image": url}, "annotations": [{"result": results}]})
    path = write_json_file(directory / "export.json", tasks)
    return {"format": "label-studio", "annotations": path}


WRITERS = [
    write_vrd,
    write_dsr,
    write_coco,
    write_label_studio,
    write_visual_genome,
    write_vg_sgg,
    write_ade20k,
]


def write_clevr(directory, image_names=("1.png",)):
    """Each scene has a large sphere at the image center, and a small cube to the left of it."""
    attributes = {"color": "red", "material": "metal", "rotation": 0}
    scene = {
        "objects": [
            attributes | {"shape": "sphere", "size": "large", "pixel_coords": [240, 160, 10.5]},
            attributes | {"shape": "cube", "size": "small", "pixel_coords": [100, 160, 10.5]},
        ],
        "relationships": {"left": [[1], []], "right": [[], [0]]},
        "directions": {"right": [1, 0, 0]},
    }
    scenes = [scene | {"image_filename": name} for name in image_names]
    return {
        "format": "clevr",
        "annotations": write_json_file(directory / "scenes.json", {"scenes": scenes}),
    }

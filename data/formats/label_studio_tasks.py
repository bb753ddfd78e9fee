"""Converts predictions to Label Studio tasks, and builds the labeling configuration for them."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from data.common.files import IMAGE_CREATOR
from data.formats.label_studio_regions import NEW_CLASS_CONTROL
from data.vocabulary import LabelMap, Vocabulary, normalize_name

type _JsonObject = dict[str, Any]

_IMAGE_TAG = "image"
_CLASS_CONTROL = "label"
_NON_XML_CHARACTERS = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")


def list_predicted_names(records: Sequence[_JsonObject]) -> tuple[list[str], list[str]]:
    """Returns the class names and the predicate names in `records`, most frequent first."""
    class_names, predicate_names = (
        [
            name
            for name, _ in Counter(
                entry[name_key] for record in records for entry in record.get(list_key, [])
            ).most_common()
        ]
        for list_key, name_key in (("objects", "name"), ("relationships", "predicate"))
    )
    return class_names, predicate_names


def build_vocabulary(class_names: Iterable[str], predicate_names: Iterable[str]) -> Vocabulary:
    """Returns the distinct names, in a form that XML can represent."""
    return Vocabulary(
        LabelMap.from_distinct(map(_sanitize_name, class_names), "class"),
        LabelMap.from_distinct(map(_sanitize_name, predicate_names), "predicate"),
    )


def build_task(record: _JsonObject, image_url: str, vocabulary: Vocabulary) -> _JsonObject:
    """Returns a task whose pre-annotation has the boxes and relationships of `record`.

    Args:
        record: as in `data.formats.coco.write_predictions`.
        vocabulary: a result of `build_vocabulary` that has all names of `record`. Label Studio
            rejects or drops a name that its configuration spells differently.
    """
    width, height = record["width"], record["height"]
    results = []
    for index, detection in enumerate(record["objects"]):
        x1, y1, x2, y2 = detection["box"]
        value = {
            "x": 100 * x1 / width,
            "y": 100 * y1 / height,
            "width": 100 * (x2 - x1) / width,
            "height": 100 * (y2 - y1) / height,
            "rotation": 0,
            "rectanglelabels": [_get_offered_name(detection["name"], vocabulary.objects)],
        }
        results.append(
            {
                "id": f"box{index}",
                "type": "rectanglelabels",
                "from_name": _CLASS_CONTROL,
                "to_name": _IMAGE_TAG,
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": value,
                "score": detection["score"],
            }
        )
    # Label Studio keeps only the first relation of an ordered pair, but it can have many labels.
    predicates_by_pair = defaultdict(list)
    for relationship in record.get("relationships", []):
        predicates_by_pair[relationship["subject"], relationship["object"]].append(
            _get_offered_name(relationship["predicate"], vocabulary.predicates)
        )
    results += [
        {
            "type": "relation",
            "from_id": f"box{subject_index}",
            "to_id": f"box{object_index}",
            "direction": "right",
            "labels": predicates,
        }
        for (subject_index, object_index), predicates in predicates_by_pair.items()
    ]
    scores = [detection["score"] for detection in record["objects"]]
    mean_score = round(sum(scores) / max(len(scores), 1), 4)
    prediction = {"model_version": "visrel", "score": mean_score, "result": results}
    return {"data": {_IMAGE_TAG: image_url}, "predictions": [prediction]}


def format_config(vocabulary: Vocabulary) -> str:
    """Returns the XML of a labeling configuration that offers the names of `vocabulary`."""
    root = Element("View")
    root.append(
        ElementTree.Comment(f" {IMAGE_CREATOR}. To add a name, copy a Label or Relation line. ")
    )
    SubElement(
        root, "Filter", name="filter", toName=_CLASS_CONTROL, minlength="1", placeholder="Class"
    )
    class_list = SubElement(root, "View", style="max-height: 7em; overflow-y: auto")
    labels = SubElement(class_list, "RectangleLabels", name=_CLASS_CONTROL, toName=_IMAGE_TAG)
    for name in vocabulary.objects:
        label = SubElement(labels, "Label", value=name)
        if "$" in name:
            # Label Studio would display `$word` as the value of a task's variable.
            label.set("html", html.escape(name))
    # The field appears when a box is selected. The fixed height keeps the image from moving then.
    field_container = SubElement(root, "View", style="height: 3.5em; overflow-y: auto")
    SubElement(
        field_container,
        "TextArea",
        name=NEW_CLASS_CONTROL,
        toName=_IMAGE_TAG,
        perRegion="true",
        editable="true",
        maxSubmissions="1",
        placeholder="Type a new class for the selected box, and press Enter",
    )
    SubElement(root, "Image", name=_IMAGE_TAG, value=f"${_IMAGE_TAG}", zoomControl="true")
    if vocabulary.predicates:
        relations = SubElement(root, "Relations", choice="multiple")
        for name in vocabulary.predicates:
            SubElement(relations, "Relation", value=name)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _get_offered_name(name: str, offered_names: LabelMap) -> str:
    return offered_names[offered_names.get_id(_sanitize_name(name))]


def _sanitize_name(name: str) -> str:
    return _NON_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", normalize_name(name))

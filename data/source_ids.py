"""The ids that an annotation file assigns to its images and categories."""

from typing import NamedTuple


class SourceIds(NamedTuple):
    """Resolves the ids in COCO results. Ids are strings, so that 7 and "7" are equal.

    Attributes:
        image_names: the name of each image in the annotation file, by image id.
        class_names: the name of each category in the annotation file, by category id.
    """

    image_names: dict[str, str]
    class_names: dict[str, str]

"""Reads Visual Genome's `image_data.json`, which contains each image's file name and size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, NotRequired, TypedDict

from pydantic import AliasChoices, Field, PositiveInt

from data.common.files import stream_json
from data.formats import Id, find_sibling_file

_EXPECTED_SCHEMA = "Visual Genome's image data, [{image_id, width, height, url}]"
# Version 1.0 of Visual Genome names every id `id`.
ImageId = Annotated[Id, Field(validation_alias=AliasChoices("image_id", "id"))]


class _Record(TypedDict):
    image_id: ImageId
    width: PositiveInt
    height: PositiveInt
    url: NotRequired[str | None]


class ImageData(NamedTuple):
    """`name` has the form `VG_100K_2/5.jpg`, and `size` is `(width, height)`."""

    id: Id
    name: str
    size: tuple[int, int]


def find_image_data(annotations_path: Path, explicit_path: Path | None) -> Path:
    return explicit_path or find_sibling_file(
        annotations_path, "image_data.json", "--image-metadata"
    )


def read_image_data(path: Path) -> Iterator[ImageData]:
    for record in stream_json(path, _Record, _EXPECTED_SCHEMA):
        url = record.get("url") or f"{record['image_id']}.jpg"
        name = "/".join(url.split("/")[-2:])
        yield ImageData(record["image_id"], name, (record["width"], record["height"]))

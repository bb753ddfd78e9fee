"""The flags of `python -m data.prepare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from data.common.flags import REQUIRED, Flags, flag, format_flag_name
from data.errors import InputError
from data.formats import vg_sgg
from data.formats.coco_boxes import BboxFormat
from data.formats.visual_genome import LabelBy

Format = Literal[
    "vrd", "dsr", "coco", "label-studio", "vg-sgg", "visual-genome", "ade20k", "clevr", "shapes"
]

_RELEASED_VAL_PERCENT = 0.1
_FILE_FORMATS = ("vrd", "dsr", "coco", "label-studio", "vg-sgg", "visual-genome", "ade20k", "clevr")
_SUPPORTED_FORMATS_BY_FLAG = {
    "annotations": _FILE_FORMATS,
    "img_dir": _FILE_FORMATS,
    "exif": _FILE_FORMATS,
    "multi_images": _FILE_FORMATS,
    "max_rels_per_image": _FILE_FORMATS,
    "val_percent": ("vrd", "dsr", "coco", "label-studio", "visual-genome", "ade20k", "clevr"),
    "image_metadata": ("vrd", "dsr", "vg-sgg", "visual-genome"),
    "objects": ("vrd", "dsr", "visual-genome", "ade20k"),
    "predicates": ("vrd", "dsr", "visual-genome"),
    "num_objects": ("visual-genome", "ade20k"),
    "min_count": ("visual-genome", "ade20k"),
    "num_predicates": ("visual-genome",),
    "label_by": ("visual-genome",),
    "relationships": ("visual-genome",),
    "bbox_format": ("coco",),
    "keep_crowd": ("coco",),
    "skip_bad_relationships": ("coco",),
    "default_predicate": ("label-studio",),
    "drop_unknown_labels": _FILE_FORMATS,
    "dicts": ("vg-sgg",),
    "val_size": ("vg-sgg",),
    "context": ("shapes",),
}


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(Flags):
    format: Format = flag(None, "annotation format (default: vrd)")
    save_dir: Path = flag(REQUIRED, "output directory, with one subdirectory per split")
    annotations: Path | None = flag(None, "annotation file")
    img_dir: Path | None = flag(
        None, "image directory; without it, only boxes and labels are stored"
    )
    exif: Literal["stored", "upright"] | None = flag(
        None,
        "coordinate frame of the boxes of an image with an EXIF rotation "
        "(default: stored; for coco and label-studio, inferred from the annotations)",
    )
    image_metadata: Path | None = flag(
        None, "image sizes: {image: {height, width}}, or Visual Genome's image_data.json"
    )
    objects: Path | None = flag(
        None, "class names in id order; for visual-genome and ade20k, the classes to keep"
    )
    predicates: Path | None = flag(
        None, "predicate names in id order; for visual-genome, the predicates to keep"
    )

    split: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = flag(
        None, "name of the split to write (default: train; for shapes, train, val and test)"
    )
    test: bool = flag(False, "write the split named test, or multi-test with --multi-images")
    val_percent: Annotated[float, Field(ge=0, lt=1)] | None = flag(
        None, "fraction of the images, taken from the end, to write as val; the rest are train"
    )
    multi_images: Path | None = flag(None, "keep only the images in this JSON list")
    num_images: PositiveInt | None = flag(
        None, "keep only the first X images; for shapes, generate X images"
    )
    max_rels_per_image: PositiveInt | None = flag(
        None, "keep only the first X relationships of each image"
    )
    skip_missing: bool = flag(False, "skip images that have no file or no known size")
    skip_bad_images: bool = flag(
        False, "skip images that cannot be decoded or differ from their annotated size"
    )
    drop_unknown_labels: bool | None = flag(
        None, "drop the classes and predicates that the train split in --save-dir lacks"
    )
    overwrite: bool = flag(False, "replace the split if it exists")

    num_objects: PositiveInt | None = flag(None, "keep the X most frequent classes")
    num_predicates: PositiveInt | None = flag(None, "keep the X most frequent predicates")
    min_count: PositiveInt | None = flag(None, "keep the names that occur at least X times")
    label_by: LabelBy | None = flag(
        None, "visual-genome: the field that labels classes and predicates"
    )
    bbox_format: BboxFormat | None = flag(
        None, "coco: whether bbox is x, y, width, height (the default) or x1, y1, x2, y2"
    )
    keep_crowd: bool | None = flag(None, "coco: keep the boxes that have iscrowd")
    skip_bad_relationships: bool | None = flag(
        None, "coco: drop the relationships that refer to an undefined id"
    )
    default_predicate: Annotated[str, Field(pattern=r"\S")] | None = flag(
        None, "label-studio: the predicate of relations that have no label (default: drop them)"
    )
    relationships: Path | None = flag(None, "visual-genome: path of relationships.json")
    dicts: Path | None = flag(None, "vg-sgg: path of VG-SGG-dicts.json")
    val_size: NonNegativeInt | None = flag(
        None,
        "vg-sgg: use the first X training images as val "
        f"(default: {vg_sgg.VAL_SIZE}, or 0 if the file has too few or defines val itself)",
    )
    seed: NonNegativeInt = flag(1234, "shapes: random seed for scene generation")
    context: Literal["near", "far"] | None = flag(
        None, "shapes: generate identical objects whose class depends on an object at this distance"
    )

    save_images: bool = flag(
        False, "Referring Relationships compatibility flag; implied by --img-dir"
    )
    image_dim: PositiveInt | None = flag(
        None, "Referring Relationships compatibility flag; use train --input-dim"
    )
    output_dim: PositiveInt | None = flag(
        None, "Referring Relationships compatibility flag; use train --output-dim"
    )

    def __post_init__(self) -> None:
        # The Referring Relationships release has no --format, and needs the image sizes even with
        # --img-dir. One version of its CLEVR script passes no compatibility flag.
        has_released_inputs = not self.format and self.img_dir and self.image_metadata
        self._set_defaults(format="vrd")
        if self.format != "shapes" and not self.annotations:
            raise InputError(f"--format {self.format} requires --annotations.")
        for name, formats in _SUPPORTED_FORMATS_BY_FLAG.items():
            if getattr(self, name) is not None and self.format not in formats:
                raise InputError(
                    f"--format {self.format} does not accept {format_flag_name(name)}."
                )
        if self.split and (self.test or self.val_percent is not None):
            raise InputError("--split cannot be combined with --test or --val-percent.")
        if self.save_images and not self.img_dir:
            raise InputError("--save-images requires --img-dir.")
        if self.test:
            self._set_defaults(split="multi-test" if self.multi_images else "test")
        if self.format == "vg-sgg" and self.split not in (None, *vg_sgg.SPLITS):
            raise InputError(f"--format vg-sgg requires a --split of {', '.join(vg_sgg.SPLITS)}.")
        if self.drop_unknown_labels and self.split in (None, "train"):
            raise InputError("--drop-unknown-labels requires a --split other than train.")
        has_compatibility_flag = self.save_images or self.image_dim or self.output_dim
        if has_released_inputs or (self.format == "vrd" and has_compatibility_flag):
            self._set_defaults(val_percent=_RELEASED_VAL_PERCENT)

    @property
    def has_validation_holdout(self) -> bool:
        return bool(self.val_percent) and not self.split

"""Decoding, resizing and finding image files."""

import io
import itertools
import os
import posixpath
import unicodedata
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pi_heif  # type: ignore[import-untyped]
from PIL import ExifTags, Image

from data.errors import InputError, format_truncated_list

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif"),
}
UNSUPPORTED_IMAGE_SUFFIXES = {
    *(".jxl", ".jp2", ".j2k", ".jpx", ".jxr", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".pcx"),
    *(".ico", ".psd", ".xcf", ".svg", ".exr", ".hdr", ".dds", ".dcm", ".qoi"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"),
}
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF")
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()


def decode_image(encoded: bytes, name: str | Path, upright: bool = False) -> Image.Image:
    """Decodes `encoded` to an RGB image. If `upright`, applies its EXIF rotation."""
    with _open_image(encoded, name) as image:
        return _load_rgb(image, upright)


def convert_to_upright_rgb(image: Image.Image, name: str) -> Image.Image:
    """Returns the result of `decode_image(upright=True)` for an already opened `image`."""
    with _translate_decoding_errors(name):
        _validate_size(image)
        converted = _load_rgb(image, upright=True)
        return image.copy() if converted is image else converted


def read_size_and_orientation(encoded: bytes, name: str | Path) -> tuple[tuple[int, int], int]:
    """Returns the stored `(width, height)` and EXIF orientation, after a complete decode."""
    with _open_image(encoded, name) as image:
        size = image.size
        # Decoding a JPEG at 1/8 scale is faster, and still reads every byte.
        image.draft(None, (1, 1))
        _load_rgb(image, upright=False)
        return size, _get_orientation(image)


def _load_rgb(image: Image.Image, upright: bool) -> Image.Image:
    """Returns an RGB image without an orientation tag, so that it is never rotated again."""
    image.load()
    orientation = _get_orientation(image)
    image = _convert_to_rgb(image)
    if orientation != 1:
        # `ImageOps.exif_transpose` also rewrites the other tags, and fails if one is malformed.
        image = (
            image.transpose(_TRANSPOSES_BY_ORIENTATION[orientation]) if upright else image.copy()
        )
        image.info = {}
    return image


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in _TRANSPOSES_BY_ORIENTATION else 1


@contextmanager
def _open_image(encoded: bytes, name: str | Path) -> Iterator[Image.Image]:
    with _translate_decoding_errors(name):
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        _validate_size(image)
        yield image


def _validate_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has no pixels, or more than {MAX_PIXELS:,} pixels")


@contextmanager
def _translate_decoding_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image in one of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # A corrupt file can make a decoder raise any exception type.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{name} cannot be decoded: {reason}") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit grayscale at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _convert_32_bit_grayscale(np.asarray(image))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_32_bit_grayscale(values: np.ndarray) -> Image.Image:
    """Accepts floats from 0 to 1, and values from 0 to 255. Other ranges have no standard white."""
    min_value, max_value = values.min(), values.max()
    if not 0 <= min_value <= max_value <= 255:
        raise ValueError(
            f"its {values.dtype} values range from {min_value:g} to {max_value:g}. Convert it to "
            "8 or 16 unsigned bits per channel."
        )
    scale = 255 if values.dtype.kind == "f" and max_value <= 1 else 1
    return Image.fromarray(np.round(values * scale).astype(np.uint8))


def resize_to_square(image: Image.Image, size: int) -> np.ndarray:
    """Resizes `image` to `(size, size, 3)` uint8 with nearest-neighbor interpolation."""
    return np.asarray(image.resize((size, size), Image.Resampling.NEAREST))


def list_images(directory: Path, suffixes: Container[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Returns the sorted image paths under `directory`, skipping hidden files and directories.

    Symbolic links are followed, unless they lead to a listed directory or to an ancestor of
    `directory`.
    """
    paths: list[Path] = []
    visited_directories: set[Path] = set()
    # Links are visited last, so that a file is listed under its real path if it has one here.
    roots = deque([directory])
    while roots:
        root = roots.popleft()
        if root != directory and root.resolve() in directory.resolve().parents:
            continue
        for parent, subdirectories, file_names in os.walk(root):
            real_path = Path(parent).resolve()
            if real_path in visited_directories:
                subdirectories.clear()
                continue
            visited_directories.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            roots += (path for name in subdirectories if (path := Path(parent, name)).is_symlink())
            paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if path.suffix.lower() in suffixes)


class _ImageName(NamedTuple):
    """A name split for comparison. Every field except `text` and `path` is in lower case."""

    text: str
    path: str
    directories: tuple[str, ...]
    stem: str
    extension: str

    @classmethod
    def from_text(cls, text: str) -> _ImageName:
        path = posixpath.normpath(unicodedata.normalize("NFC", text.replace("\\", "/")))
        *directories, file_name = path.lower().split("/")
        stem, extension = posixpath.splitext(file_name)
        if extension not in IMAGE_SUFFIXES:
            stem, extension = file_name, ""
        return cls(
            text, path, tuple(d for d in directories if d not in ("", "..")), stem, extension
        )


class _Match(NamedTuple):
    """Two names with the same stem, where the directories of one end with those of the other."""

    query: _ImageName
    target: _ImageName

    @property
    def common_depth(self) -> int:
        return min(len(self.query.directories), len(self.target.directories))

    @property
    def prefixes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The leading directories that only the query has, and those that only the target has."""
        end = -self.common_depth or None
        return self.query.directories[:end], self.target.directories[:end]

    @property
    def has_other_extension(self) -> bool:
        return len({self.query.extension, self.target.extension} - {""}) > 1

    @property
    def rank(self) -> tuple[int, ...]:
        """A higher rank is a closer match."""
        query, target = self
        return (
            self.common_depth,
            query.extension == target.extension,
            query.directories == target.directories,
            query.path == target.path,
        )


class _Layout(NamedTuple):
    """The number of leading directories common to all names of a source, and their extensions."""

    root_depth: int
    extensions: set[str]

    @classmethod
    def from_names(cls, names: list[_ImageName]) -> _Layout:
        columns = zip(*{name.directories for name in names}, strict=False)
        common_columns = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
        return cls(len(list(common_columns)), {name.extension for name in names})

    def is_conversion(self, prefix: tuple[str, ...], original_extension: str) -> bool:
        """Returns whether a file under `prefix` can be an image converted from another extension.

        `masks/2.png` is not `2.jpg` in a source that also has `images/1.jpg`.
        """
        return len(prefix) <= self.root_depth or original_extension not in self.extensions


class NameIndex:
    """Matches the image names of two sources that differ in root, letter case or extension.

    `frames/cam1/1.png` matches `cam1/1.png` and `1.png`, but never `cam2/1.png`.
    """

    def __init__(self, names: list[str], source: Path | str) -> None:
        self._source = source
        targets = list(map(_ImageName.from_text, names))
        # A directory contains unrelated files such as masks, whereas a file lists only its images.
        self._directory = source if isinstance(source, Path) and source.is_dir() else None
        self._layout = _Layout.from_names(targets if self._directory else [])
        self._targets_by_suffix = defaultdict(list)
        self._targets_by_path = defaultdict(list)
        for target in targets:
            self._targets_by_path[target.directories, target.stem].append(target)
            for start in range(len(target.directories) + 1):
                self._targets_by_suffix[target.directories[start:], target.stem].append(target)

    def find(self, name: str) -> str | None:
        query = _ImageName.from_text(name)
        match = self._select_match(self._list_candidates(query), _Layout.from_names([query]))
        return match.target.text if match else None

    def match(self, names: list[str]) -> dict[str, str]:
        """Maps `names` one-to-one to indexed names. Names without a match are omitted."""
        queries = list(map(_ImageName.from_text, dict.fromkeys(names)))
        query_layout = _Layout.from_names(queries)
        # A directory whose file loses to a closer match contains masks, thumbnails or another
        # camera's frames, so none of its files substitutes for a missing image.
        excluded_prefixes = set()

        def exclude_other_prefixes(candidates: list[_Match], best: _Match) -> None:
            if len(candidates) > 1:
                excluded_prefixes.update({match.prefixes for match in candidates} - {best.prefixes})

        matches_by_target = defaultdict(list)
        for query in queries:
            candidates = self._list_candidates(query)
            if best := self._select_match(candidates, query_layout):
                matches_by_target[best.target.text].append(best)
                exclude_other_prefixes(candidates, best)
        matches = []
        for target_name, candidates in matches_by_target.items():
            best, *ties = _select_closest(candidates)
            if ties:
                tied_names = format_truncated_list([match.query.text for match in (best, *ties)])
                raise InputError(f"{tied_names} all match {target_name} in {self._source}.")
            matches.append(best)
            exclude_other_prefixes(candidates, best)
        excluded_prefixes.discard(((), ()))
        return {
            match.query.text: match.target.text
            for match in matches
            if not excluded_prefixes or match.prefixes not in excluded_prefixes
        }

    def _list_candidates(self, query: _ImageName) -> list[_Match]:
        targets = list(self._targets_by_suffix.get((query.directories, query.stem), ()))
        if not targets and self._is_unlisted_file(query):
            targets.append(query)
        for start in range(1, len(query.directories) + 1):
            targets += self._targets_by_path.get((query.directories[start:], query.stem), ())
        return [_Match(query, target) for target in targets]

    def _is_unlisted_file(self, query: _ImageName) -> bool:
        """Detects a path through a symbolic link, whose files `list_images` lists only once."""
        if not (self._directory and query.directories) or query.path.startswith(("/", ".")):
            return False
        return (self._directory / query.text).is_file()

    def _select_match(self, candidates: list[_Match], query_layout: _Layout) -> _Match | None:
        """Returns the closest of one query's `candidates`, or raises `InputError` on a tie."""
        candidates = [
            match
            for match in candidates
            if not match.has_other_extension
            or (
                query_layout.is_conversion(match.prefixes[0], match.target.extension)
                and self._layout.is_conversion(match.prefixes[1], match.query.extension)
            )
        ]
        if not candidates:
            return None
        best, *ties = _select_closest(candidates)
        if ties:
            tied_names = format_truncated_list([match.target.text for match in (best, *ties)])
            raise InputError(
                f"The image name {best.query.text} is ambiguous: it matches {tied_names} in "
                f"{self._source}."
            )
        return best


def _select_closest(matches: list[_Match]) -> list[_Match]:
    if len(matches) == 1:
        return matches
    max_rank = max(match.rank for match in matches)
    return [match for match in matches if match.rank == max_rank]

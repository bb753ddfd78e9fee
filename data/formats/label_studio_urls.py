"""How Label Studio's tasks refer to image files, and which files its editor can display."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import parse_qs, quote, unquote, urlsplit

from data import images
from data.common.files import read_bytes
from data.errors import InputError, format_truncated_list

# Chromium ignores the EXIF rotation of these files.
SUFFIXES_WITHOUT_BROWSER_EXIF = {".webp"}
_SUFFIXES_WITHOUT_BROWSER_SUPPORT = {".tif", ".tiff", ".heic", ".heif", ".hif"}
_LOCAL_FILES_ROUTE = "/data/local-files/"
# Label Studio stores an upload as `upload/PROJECT/PREFIX-NAME`, with a random prefix.
_UPLOAD_PATTERN = re.compile(r"(?:^|/data/)upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))$")


def build_local_file_url(relative_path: PurePath) -> str:
    """Returns the URL of a file whose path is relative to Label Studio's document root."""
    return f"{_LOCAL_FILES_ROUTE}?d={quote(os.fsencode(relative_path.as_posix()))}"


def is_displayable(path: Path) -> bool:
    """Returns whether a browser displays the image file as a predictor reads it."""
    if path.suffix.lower() in SUFFIXES_WITHOUT_BROWSER_EXIF:
        return images.read_size_and_orientation(read_bytes(path), path)[1] == 1
    return path.suffix.lower() not in _SUFFIXES_WITHOUT_BROWSER_SUPPORT


def extract_path(url: str) -> str:
    """Returns the file path in a local-file, upload, web or cloud URL, or in a plain path."""
    if not re.match(r"https?://|/", url, re.I):
        # The key in a cloud storage URL, such as s3://bucket/key, is not percent-encoded.
        return re.sub(r"^\w{2,}://[^/]*/", "", url)
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"The image URL {url!r} is invalid: {error}.") from error
    query = parse_qs(parts.query)
    if "d" in query and parts.path.rstrip("/").endswith(_LOCAL_FILES_ROUTE.rstrip("/")):
        return query["d"][0]
    if "filepath" in query:
        return query["filepath"][0]
    return unquote(parts.path) if parts.netloc or _UPLOAD_PATTERN.search(url) else url


def restore_upload_names(paths: Sequence[str], image_directory: Path | None) -> list[str]:
    """Replaces the path of each upload with the name of its file, and keeps the other paths.

    Args:
        image_directory: contains either Label Studio's copies or the original files.
    """
    uploads = [_UPLOAD_PATTERN.search(path) for path in paths]
    upload_counts = Counter(name for _, name in {upload.groups() for upload in uploads if upload})
    files_by_name = defaultdict(list)
    if image_directory and upload_counts:
        for path in images.list_images(image_directory):
            files_by_name[_sanitize_name(path.name)].append(path.relative_to(image_directory))

    def restore_name(upload: re.Match[str]) -> str:
        stored_name, original_name = upload.groups()
        # Only the prefix distinguishes different uploads that have the same name.
        if _sanitize_name(stored_name) in files_by_name or upload_counts[original_name] > 1:
            return stored_name
        candidates = files_by_name.get(_sanitize_name(original_name), [Path(original_name)])
        if len(candidates) > 1:
            raise InputError(
                f"The upload {stored_name} matches {format_truncated_list(candidates)} in "
                f"{image_directory}. Pass Label Studio's media/upload directory as --img-dir."
            )
        return candidates[0].as_posix()

    return [
        restore_name(upload) if upload else path
        for path, upload in zip(paths, uploads, strict=True)
    ]


def has_image_suffix(url: str) -> bool:
    return posixpath.splitext(extract_path(url))[1].lower() in images.IMAGE_SUFFIXES


def _sanitize_name(file_name: str) -> str:
    """Changes `file_name` as Label Studio does on upload: `a (1).jpg` becomes `a_1.jpg`."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", file_name).strip().replace(" ", "_"))

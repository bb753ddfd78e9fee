"""Queries and updates of a search index whose images all have the entry of one synthetic image."""

import functools
import hashlib
import itertools
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from experiments.speed.pretrained import time_encoding, write_images
from experiments.speed.scenes import generate_jpeg, generate_scene
from experiments.speed.timing import Timing, time_call, time_interleaved_calls
from referring_relationships.retrieval.searcher import Searcher
from referring_relationships.search import load_searcher


def build_searcher(image_count: int, work_directory: Path) -> Searcher:
    """Each image has its own row in the database, so the index has its real size."""
    rng = np.random.default_rng(0)
    encoded = generate_jpeg(rng, generate_scene(rng, ""))
    image_directory = work_directory / "images"
    image_directory.mkdir()
    (image_directory / "first.jpg").write_bytes(encoded)
    searcher = load_searcher(image_directory, index_dir=work_directory)
    with closing(sqlite3.connect(searcher.index_path)) as connection, connection:
        entry = connection.execute("SELECT checksum, content FROM entries").fetchone()
        for index in range(1, image_count):
            # A file whose content is already indexed is never decoded.
            content = str(index).encode()
            (image_directory / f"{index}.jpg").write_bytes(content)
            row = hashlib.sha256(content).digest(), *entry
            connection.execute("INSERT INTO entries VALUES (?, ?, ?)", row)
    assert searcher.update_index().image_count == image_count
    return searcher


def time_query(image_count: int, work_directory: Path) -> Timing:
    """A query with two names that are new to the text encoders, against reloading the index."""
    searcher = build_searcher(image_count, work_directory)
    queries = (f"worker {number} next to forklift {number}" for number in itertools.count())
    return time_interleaved_calls(lambda: searcher(next(queries)), searcher.update_index)


def time_indexing(work_directory: Path) -> Timing:
    """Adds 40 images to the index, against decoding them and running only the image encoder."""
    searcher = build_searcher(1, work_directory)
    paths = write_images(work_directory / "images" / "new", 41)
    paths.pop(0).unlink()  # It equals the image that is already indexed.
    return Timing(time_call(searcher.update_index), time_encoding(paths))


TIMINGS: dict[str, Callable[[Path], Timing]] = {
    "search-indexing": time_indexing,
    "search-1k": functools.partial(time_query, 1_000),
    "search-10k": functools.partial(time_query, 10_000),
}

"""The persistent index, with entries that are an image's first pixel."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data.errors import InputError
from referring_relationships.retrieval.index import ImageIndex

ROOT = Path(__file__).parents[2]
ENTRY_DTYPE = np.dtype([("value", "<i4")])
# Updates the index. At the image whose value is argv[2], it prints a line and waits for one.
INDEXING_PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from referring_relationships.retrieval.index import ImageIndex

def compute_entry(image):
    if (value := image.getpixel((0, 0))[0]) == int(sys.argv[2]):
        print("paused", flush=True)
        input()
    return np.array((value,), dtype)

root, dtype = Path(sys.argv[1]), np.dtype([("value", "<i4")])
index = ImageIndex(root / "index", "key", dtype, compute_entry)
images, update = index.update(sorted(root.glob("images/*")), [root / "images"])
print(images.entries["value"].tolist(), update.encoded_count)
"""


def write_image(path, value):
    Image.new("RGB", (4, 4), (value, 0, 0)).save(path, "BMP")


def compute_entry(image):
    return np.array((image.getpixel((0, 0))[0],), ENTRY_DTYPE)


def update_index(directory, key="key"):
    """Returns the entries' values and the update."""
    index = ImageIndex(directory.parent / "index", key, ENTRY_DTYPE, compute_entry)
    images, update = index.update(sorted(directory.iterdir()), [directory])
    assert len(images.paths) == len(images.entries) == update.image_count
    return images.entries["value"].tolist(), update


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory.parent / "index/key.sqlite3")) as connection, connection:
        return connection.execute(statement).fetchall()


def start_indexing(directory, pause_value):
    command = [sys.executable, "-c", INDEXING_PROGRAM, directory.parent, str(pause_value)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "images").mkdir()
    for value in range(4):
        write_image(tmp_path / f"images/{value}.bmp", value)
    return tmp_path / "images"


def test_unchanged_files_are_not_read_again(directory, monkeypatch):
    assert update_index(directory)[1].encoded_count == 4
    monkeypatch.setattr("referring_relationships.retrieval.index.read_bytes", pytest.fail)
    assert update_index(directory)[0] == [0, 1, 2, 3]


def test_only_added_and_changed_files_are_encoded(directory):
    update_index(directory)
    status = (directory / "1.bmp").stat()
    write_image(directory / "1.bmp", 11)
    os.utime(directory / "1.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    write_image(directory / "4.bmp", 4)
    (directory / "0.bmp").unlink()
    (directory / "2.bmp").rename(directory / os.fsdecode(b"5\xff.bmp"))
    values, update = update_index(directory)
    assert values == [11, 3, 4, 2]
    assert (update.encoded_count, update.removed_count) == (2, 2)
    assert execute_sql(directory, "SELECT count(*) FROM entries") == [(4,)]


def test_missing_files_of_other_directories_keep_their_entries(directory):
    update_index(directory)
    unmounted = directory.rename(directory.with_name("unmounted"))
    other_directory = directory.with_name("image")
    other_directory.mkdir()
    write_image(other_directory / "9.bmp", 9)
    assert update_index(other_directory)[0] == [9]
    assert update_index(unmounted)[1].encoded_count == 0


def test_another_key_has_its_own_entries(directory):
    update_index(directory)
    assert update_index(directory, "other")[1].encoded_count == 4


def test_unreadable_files_are_counted_and_skipped(directory):
    update_index(directory)
    (directory / "1.bmp").write_text("text")
    (directory / "link.jpg").symlink_to("missing")
    os.mkfifo(directory / "pipe.jpg")
    values, update = update_index(directory)
    assert values == [0, 2, 3]
    assert "3 skipped" in str(update) and "1.bmp is not an image" in update.errors[0]


def test_corrupt_entry_is_encoded_again(directory):
    update_index(directory)
    execute_sql(directory, "UPDATE entries SET content = x'09000000' WHERE rowid = 2")
    values, update = update_index(directory)
    assert (values, update.encoded_count) == ([0, 1, 2, 3], 1)


def test_corrupt_database_and_unwritable_directory_are_input_errors(directory):
    (directory.parent / "index").touch()
    with pytest.raises(InputError, match="Choose another --index-dir"):
        update_index(directory)
    (directory.parent / "index").unlink()
    update_index(directory)
    (directory.parent / "index/key.sqlite3").write_text("text" * 100)
    with pytest.raises(InputError, match=r"key\.sqlite3 is corrupt"):
        update_index(directory)


def test_default_location_is_the_user_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    index = ImageIndex(None, "key", ENTRY_DTYPE, compute_entry)
    assert index.path == tmp_path / "visrel/search/key.sqlite3"


def test_killed_process_keeps_its_finished_entries(directory):
    with start_indexing(directory, pause_value=3) as process:
        assert process.stdout.readline() == "paused\n"
        process.send_signal(signal.SIGKILL)
    values, update = update_index(directory)
    assert (values, update.encoded_count) == ([0, 1, 2, 3], 1)


def test_two_processes_share_their_entries(directory):
    with start_indexing(directory, pause_value=1) as process:
        assert process.stdout.readline() == "paused\n"
        values, update = update_index(directory)
        assert process.communicate("\n")[0] == "[0, 1, 2, 3] 2\n"
    assert (values, update.encoded_count) == ([0, 1, 2, 3], 3)

"""JSON depth limits, output validation, writing through special files, and locks."""

import errno
import fcntl
import io
import json
import os
import pty
import socket
import subprocess
import sys
import tty
from concurrent.futures import ThreadPoolExecutor

import pytest

from data.common import files
from data.common.json_depth import MAX_JSON_DEPTH, DepthLimitedReader, JsonDepthError
from data.errors import InputError
from visrel.metrics.report import Report

JSON_READERS = [
    lambda path: files.read_json(path, object, "a list"),
    lambda path: list(files.stream_json(path, object, "a list")),
]


@pytest.mark.parametrize("read", JSON_READERS)
def test_json_depth_is_limited(read, tmp_path):
    path = tmp_path / "nested.json"
    path.write_text("[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH)
    assert read(path) == json.loads(path.read_text())
    path.write_text("[" + '{"a":' * MAX_JSON_DEPTH + "1" + "}" * MAX_JSON_DEPTH + "]")
    with pytest.raises(InputError, match=r"nested\.json .* more than 100 levels"):
        read(path)


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 1000])
def test_depth_ignores_brackets_in_strings_across_chunks(chunk_size):
    def read_all(text):
        reader = DepthLimitedReader(io.BytesIO(text.encode()))
        return b"".join(iter(lambda: reader.read(chunk_size), b"")).decode()

    strings = json.dumps(['"' + "[" * 200, "\\", "{" * 200, '\\"', "]" * 200, "\n"])
    assert read_all(strings) == strings
    with pytest.raises(JsonDepthError):
        read_all(strings[:-1] + "," + "[" * MAX_JSON_DEPTH)


@pytest.mark.parametrize("read", [*JSON_READERS, files.read_text])
def test_missing_file_raises_input_error(read, tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        read(tmp_path / "absent.json")


def test_output_replaces_only_its_own_file_type(tmp_path):
    path = tmp_path / "scores.json"
    path.touch()
    files.validate_output_file(path, Report, "--output")
    Report("test", 1, "", {"R@50": float("nan")}).print_and_save(path)
    files.validate_output_file(path, Report, "--output", [None, tmp_path / "absent"])
    (tmp_path / "alias.json").symlink_to(path)
    with pytest.raises(InputError, match="is an input"):
        files.validate_output_file(path, Report, "--output", [tmp_path / "alias.json"])
    with pytest.raises(InputError, match="is not a writable directory"):
        files.validate_output_file(path / "scores.json", Report, "--output")
    with pytest.raises(InputError, match="is a directory"):
        files.validate_output_file(tmp_path, Report, "--output")
    for content in (b'{"images": [], "annotations": []}', b"\x89PNG", b"notes"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not an earlier output"):
            files.validate_output_file(path, Report, "--output")


def test_write_follows_symbolic_link(tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "results/1.json"
    link.symlink_to(target)
    for content in ([1], [2]):
        files.write_json(link, content)
        assert link.is_symlink()
        assert json.loads(target.read_text()) == content


def test_write_goes_through_fifo(tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    files.validate_output_file(path, Report, "--output")
    with ThreadPoolExecutor() as executor:
        content = executor.submit(path.read_text)
        files.write_json(path, [1])
        assert json.loads(content.result()) == [1]
    assert path.is_fifo()


def test_write_goes_through_device(tmp_path):
    controller, terminal = pty.openpty()
    tty.setraw(terminal)
    link = tmp_path / "terminal"
    link.symlink_to(os.ttyname(terminal))
    files.write_json(link, 7)
    assert os.read(controller, 10) == b"7\n"
    assert link.is_char_device()
    os.close(controller)
    os.close(terminal)


def test_full_disk_error_names_path_and_preserves_file(tmp_path):
    path = tmp_path / "a.json"
    path.write_text("1")
    with pytest.raises(OSError, match=r"No space.*a\.json"), files.write_file_atomically(path):
        raise OSError(errno.ENOSPC, "write failed")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1"]


def disable_flock(monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_error)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 1.0)


@pytest.mark.parametrize("error_number", [37, 38, 524])
def test_lock_is_exclusive_without_flock(error_number, monkeypatch, tmp_path):
    disable_flock(monkeypatch, error_number)

    def acquire_lock():
        with files.lock_directory(tmp_path):
            return True

    with ThreadPoolExecutor() as executor, files.lock_directory(tmp_path):
        error = executor.submit(acquire_lock).exception()
    assert isinstance(error, InputError)
    assert ".lock.lease" in str(error)
    assert acquire_lock()


def test_lease_of_job_killed_on_another_host_expires(monkeypatch, tmp_path):
    lease_path = tmp_path / ".lock.lease"
    program = (
        "import filelock, os, sys; lease = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0);"
        "lease.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, lease_path], check=True)
    stale_marker = lease_path.read_text().replace(socket.gethostname(), "other-node")
    assert "other-node" in stale_marker
    lease_path.write_text(stale_marker)
    disable_flock(monkeypatch, 38)
    with files.lock_directory(tmp_path):
        assert "other-node" not in lease_path.read_text()

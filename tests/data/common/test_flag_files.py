"""Flag files, and the validation of options that are created in Python."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from data.common.flag_files import split_arguments
from data.errors import InputError
from kern import Options
from visrel.recall.command import RecallOptions


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--save-dir out/seed#3 # it's short", ["--save-dir", "out/seed#3"]),
        ("--save-dir '#3' \"a 'b'\" x=''", ["--save-dir", "#3", "a 'b'", "x="]),
        (r"--data-dir D:\new\train \\host\set", ["--data-dir", r"D:\new\train", r"\\host\set"]),
        (r'--data-dir "D:\my data\" --lr 1', ["--data-dir", "D:\\my data\\", "--lr", "1"]),
        (r"--data-dir D:\set\ --lr 1", ["--data-dir", "D:\\set\\", "--lr", "1"]),
        (r"--data-dir my\ data", ["--data-dir", "my data"]),
        ("--lr 1 \\\n--seed\\ \n 2 # note \\\n--mirror", ["--lr", "1", "--seed", "2", "--mirror"]),
    ],
)
def test_arguments_are_split_as_written(text, expected):
    assert split_arguments(text) == expected


def test_included_file_is_relative_to_the_including_file(tmp_path):
    (tmp_path / "common.flags").write_text("--recipe cpu --seed 5 --epochs 6")
    (tmp_path / "trial.flags").write_bytes(b"--recipe common.flags \\\r\n --epochs 7\r\n")
    flags = {"recipe": tmp_path / "trial.flags", "pairs": 9}
    assert Options.of(**flags) == Options.of(recipe="cpu", seed=5, epochs=7, pairs=9)
    assert Options.expand_flag_files(flags).keys() == {"recipe", "seed", "epochs", "pairs"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--recipe trial.flags", "includes itself"),
        ("--recipe absent.flags", r"trial\.flags: --recipe absent\.flags is neither"),
        (f"--recipe {'x' * 300}", "is neither a file"),
        ("--save-dir 'out", "is not closed"),
        ("--save-dir a\0b", "NUL character"),
        ("--help", "unrecognized arguments: --help"),
        ("# --epochs 1", "contains no flags"),
    ],
)
def test_invalid_flag_file_is_rejected(tmp_path, text, message):
    (tmp_path / "trial.flags").write_text(text)
    with pytest.raises(InputError, match=message):
        Options.of(recipe=tmp_path / "trial.flags")


def test_constructor_and_replace_validate_and_convert():
    assert Options(save_dir="out", lr_cuts=[0.5]) == Options.of(save_dir=Path("out"), lr_cuts=0.5)
    with pytest.raises(InputError, match="--opt lion"):
        Options(opt="lion")
    with pytest.raises(InputError, match="--epochs -1"):
        dataclasses.replace(Options(), epochs=-1)


@pytest.mark.parametrize("value", [20, "20", np.int64(20), [20]])
def test_single_value_is_accepted_for_a_list(value):
    assert RecallOptions.of(truth="a", predictions="b", at=value).at == (20,)

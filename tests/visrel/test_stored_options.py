import dataclasses
import json
import shutil
from typing import ClassVar

import pytest

from data.common.flags import flag
from data.errors import InputError
from dsr.config import Options
from tests.test_released_formats import VERSION_1
from visrel.run_folder import RunDirectory


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(shutil.copytree(VERSION_1 / "dsr", tmp_path / "run"))


def add_stored_options(run_directory, **options):
    manifest = json.loads(run_directory.manifest.read_text())
    manifest["options"] |= options
    run_directory.manifest.write_text(json.dumps(manifest))


def test_added_flag_takes_its_legacy_value_and_not_its_default(run_directory):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NewOptions(Options):
        temperature: float = flag(2.0, "", legacy_value=1.0)

    assert run_directory.read_options(NewOptions).temperature == 1.0
    add_stored_options(run_directory, temperature=3.0)
    assert run_directory.read_options(NewOptions).temperature == 3.0


def test_added_flag_without_legacy_value_is_an_error(run_directory):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NewOptions(Options):
        temperature: float = flag(2.0, "")

    with pytest.raises(InputError, match=r"run\.json: The option temperature is missing"):
        run_directory.read_options(NewOptions)


def test_removed_flag_is_dropped_and_unknown_flag_is_an_error(run_directory):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NewOptions(Options):
        removed_flags: ClassVar = frozenset({"temperature"})

    expected = run_directory.read_options(Options).serialize_options()
    add_stored_options(run_directory, temperature=3.0)
    assert run_directory.read_options(NewOptions).serialize_options() == expected
    with pytest.raises(InputError, match="temperature is unknown"):
        run_directory.read_options(Options)

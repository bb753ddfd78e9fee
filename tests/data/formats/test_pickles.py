import pickle

import numpy as np
import pytest

from data.errors import InputError
from data.formats.pickles import convert_arrays_to_lists, read_pickle


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_load_from_every_pickle_protocol(protocol, tmp_path):
    content = [
        None,
        {"boxes": np.uint16([[1, 300]]), "empty": np.empty(0), "scalars": (np.int8(2),)},
    ]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    actual = convert_arrays_to_lists(read_pickle(tmp_path / "a.pkl"))
    assert actual == [None, {"boxes": [[1, 300]], "empty": [], "scalars": [2]}]


@pytest.mark.parametrize("wrap_value", [lambda value: value, lambda value: np.array([value])])
def test_pickle_with_disallowed_global_is_rejected(wrap_value, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(wrap_value(FileCreator())))
    with pytest.raises(InputError, match="open, which is not allowed"):
        read_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "created").exists()


def test_object_string_and_byte_swapped_arrays_are_loaded(tmp_path):
    content = [np.array([[1], None], object), np.array(["é"]), np.eye(2, 3, 1, ">f4").T]
    for protocol in (2, 5):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
        actual = convert_arrays_to_lists(read_pickle(tmp_path / "a.pkl"))
        assert actual == [array.tolist() for array in content]


def build_repeated_lists():
    content = [0]
    for _ in range(12):
        content = [content] * 10
    return content


@pytest.mark.parametrize(
    ("serialized", "message"),
    [
        (pickle.dumps(np.arange(2), 2).replace(b"i8", b"m8"), "the dtype 'm8' is not supported"),
        (pickle.dumps(np.array([None]), 2).replace(b"K\x01\x85", b"K\x09\x85"), "the shape"),
        (b"]q\x00h\x00a.", "nested more than 20 levels"),
        (pickle.dumps(build_repeated_lists()), "far larger than the file"),
        (pickle.dumps(np.empty((10**9, 0))), "far larger than the file"),
        (pickle.BYTEARRAY8 + (2**50).to_bytes(8, "little"), "EOFError"),
        (b"FF\n.", r"could not convert[^\n]*$"),
    ],
)
def test_corrupt_pickle_raises_input_error(serialized, message, tmp_path):
    (tmp_path / "a.pkl").write_bytes(serialized)
    with pytest.raises(InputError, match=message):
        read_pickle(tmp_path / "a.pkl")


def test_truncated_pickle_raises_input_error(tmp_path):
    serialized = pickle.dumps({"boxes": np.arange(4)}, 2)
    for length in range(0, len(serialized), 7):
        (tmp_path / "a.pkl").write_bytes(serialized[:length])
        with pytest.raises(InputError, match=r"a\.pkl cannot be read"):
            read_pickle(tmp_path / "a.pkl")

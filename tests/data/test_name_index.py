"""Matching the image names of two sources."""

import pytest

from data.errors import InputError
from data.images import NameIndex


@pytest.mark.parametrize(
    ("indexed_names", "expected"),
    [
        (["left/7.png", "left/8.png"], {"left/7.png": "left/7.png", "right/8.png": None}),
        (["rgb/7.jpg", "depth/8.png"], {"7.jpg": "rgb/7.jpg", "8.jpg": None}),
        (["rgb/7.jpg", "depth/8.png"], {"8.jpg": None}),
        (["7.jpg", "8.jpg"], {"set/rgb/7.jpg": "7.jpg", "set/depth/8.png": None}),
        (["7.jpg", "small/7.jpg", "small/8.jpg"], {"7.jpg": "7.jpg", "8.jpg": None}),
        (["7.jpg", "8.jpg"], {"7.jpg": "7.jpg", "old/7.jpg": None, "old/8.jpg": None}),
        (["left/7.png"], {"clips/right/7.png": None}),
        (["a/7.png", "b/7.png"], {"/clips/a/7.png": "a/7.png", "/clips/b/7.png": "b/7.png"}),
        (["x/a/7.png", "x/b/7.png"], {"a/7.jpg": "x/a/7.png", "b\\7.PNG": "x/b/7.png"}),
        (["7.png", "a/7.png"], {"x/7.png": "7.png", "x/a/7.png": "a/7.png"}),
        (["part1/7.jpg", "part2/8.jpg"], {"7.jpg": "part1/7.jpg", "8": "part2/8.jpg"}),
        (["A.JPG", "a.jpg", "b.png"], {"A.JPG": "A.JPG", "a.jpg": "a.jpg", "B.jpg": "b.png"}),
        (["photos/7.jpg"], {"../photos/./7.jpg": "photos/7.jpg"}),
        (["caf\u00e9.jpg"], {"C:\\data\\cafe\u0301.jpg": "caf\u00e9.jpg"}),
    ],
)
def test_names_match_only_within_compatible_directories(indexed_names, expected, tmp_path):
    matches = NameIndex(indexed_names, tmp_path).match(list(expected))
    assert {name: matches.get(name) for name in expected} == expected


def test_find_prefers_longest_common_directory_and_rejects_ties():
    index = NameIndex(["a/7.png", "b/7.png"], "source")
    assert index.find("clips/b/7.png") == "b/7.png"
    assert index.find("c/7.png") is None
    with pytest.raises(InputError, match=r"ambiguous: it matches a/7\.png, b/7\.png"):
        index.find("7.png")

"""Decoding and listing image files."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from data import images
from data.errors import InputError


def encode_image(image, image_format, **settings):
    encoded = io.BytesIO()
    image.save(encoded, image_format, **settings)
    return encoded.getvalue()


def create_marked_image():
    """Returns a blue 96x64 image with a red top-left quarter."""
    image = Image.new("RGB", (96, 64), "blue")
    image.paste("red", (0, 0, 48, 32))
    return image


def assert_is_rotated_clockwise(image):
    assert image.size == (64, 96)
    corners = [image.getpixel((56, 8)), image.getpixel((8, 8))]
    np.testing.assert_allclose(corners, [(255, 0, 0), (0, 0, 255)], atol=20)


@pytest.mark.parametrize("orientation", range(10))
def test_orientation_matches_pillow_and_is_applied_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    encoded = encode_image(create_marked_image(), "JPEG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    upright, stored = (images.decode_image(encoded, "x", upright) for upright in (True, False))
    np.testing.assert_array_equal(upright, expected)
    for image in (upright, stored):
        np.testing.assert_array_equal(images.convert_to_upright_rgb(image, "x"), image)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_malformed_tag_does_not_prevent_rotation(image_format):
    # YResolution is a string here, but must be a rational number.
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011B, 2, 4, b"300")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    encoded = encode_image(create_marked_image(), image_format, exif=exif)
    assert images.read_size_and_orientation(encoded, "x") == ((96, 64), 6)
    assert_is_rotated_clockwise(images.decode_image(encoded, "x", upright=True))
    assert_is_rotated_clockwise(images.convert_to_upright_rgb(Image.open(io.BytesIO(encoded)), "x"))


def test_phone_formats_are_listed_and_decoded_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    create_marked_image().save(tmp_path / "a.avif", exif=exif.tobytes())
    create_marked_image().save(tmp_path / "b.jfif", exif=exif.tobytes())
    Path(__file__).with_name("rotated.heic").copy(tmp_path / "c.HEIC")
    paths = images.list_images(tmp_path)
    assert len(paths) == 3
    for path in paths:
        assert_is_rotated_clockwise(images.decode_image(path.read_bytes(), path, upright=True))


@pytest.mark.parametrize(
    "values", [np.float32([0, 0.2, 1]), np.float32([0, 51, 255]), np.int32([0, 51, 255])]
)
def test_32_bit_grayscale_in_a_standard_range_is_decoded(values):
    image = images.decode_image(encode_image(Image.fromarray(values[None]), "TIFF"), "x")
    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    "values", [np.float32([-1, 1]), np.float32([0, np.nan]), np.int32([0, 4000])]
)
@pytest.mark.parametrize("read", [images.decode_image, images.read_size_and_orientation])
def test_32_bit_grayscale_in_another_range_is_rejected(values, read):
    with pytest.raises(InputError, match=r"depth\.tif cannot be decoded: .* values range from"):
        read(encode_image(Image.fromarray(values[None]), "TIFF"), "depth.tif")


def test_symbolic_links_list_each_file_once(tmp_path):
    root = tmp_path / "set/images"
    for path in (root / "day/1.png", tmp_path / "set/2.png", tmp_path / "external/3.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    links = {"up": "..", "day/root": "..", "alias": "day", "more": tmp_path / "external"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    names = [path.relative_to(root).as_posix() for path in images.list_images(root)]
    assert names == ["day/1.png", "more/3.png"]
    matches = images.NameIndex(names, root).match(["alias/1.png", "../2.png"])
    assert matches == {"alias/1.png": "alias/1.png"}

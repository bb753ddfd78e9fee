import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from data import images
from data.errors import InputError
from visrel.inference import inputs, serving
from visrel.results import InputImage


def encode_random_image(mode, image_format, **settings):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    encoded = io.BytesIO()
    image = Image.fromarray(pixels[..., :3] if (mode, image_format) == ("P", "BMP") else pixels)
    image.convert(mode).save(encoded, image_format, **settings)
    return encoded.getvalue()


decode_upright = tf.function(serving.decode_upright, [serving.IMAGE], autograph=False)


def assert_decoding_matches_pillow(encoded):
    expected = np.asarray(images.decode_image(encoded, "x", upright=True))
    np.testing.assert_allclose(decode_upright(encoded), expected, atol=1)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        *[(mode, "JPEG") for mode in ("RGB", "L", "CMYK")],
        *[(mode, "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")],
        ("RGB", "GIF"),
        *[(mode, "BMP") for mode in ("RGB", "RGBA", "L", "P")],
        ("RGB", "WEBP"),
        ("RGBA", "WEBP"),
    ],
)
def test_decoding_matches_pillow_for_each_format(mode, image_format):
    assert_decoding_matches_pillow(encode_random_image(mode, image_format))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_applies_exif_orientation(orientation, byte_order, image_format):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[0x010F], exif[0x0112] = "a camera", orientation
    assert_decoding_matches_pillow(encode_random_image("RGB", image_format, exif=exif))


def create_png_text(keyword, text, is_compressed=False):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt(keyword, text, zip=is_compressed)
    return {"pnginfo": chunks}


XMP = "<tiff:Orientation>8</tiff:Orientation>"
LONG_ORIENTATION = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 3, 0)


@pytest.mark.parametrize(
    ("mode", "image_format", "settings"),
    [
        ("RGB", "JPEG", {"xmp": XMP.encode()}),
        ("RGB", "JPEG", {"xmp": XMP.encode(), "exif": LONG_ORIENTATION}),
        ("RGB", "WEBP", {"xmp": b'<a tiff:Orientation="6"/>'}),
        ("RGB", "PNG", create_png_text("XML:com.adobe.xmp", XMP)),
        ("P", "PNG", {"transparency": 0}),
        ("L", "GIF", {"duration": 3000}),
        ("RGB", "GIF", {"save_all": True, "append_images": [Image.new("RGB", (30, 20), "red")]}),
    ],
)
def test_decoding_matches_pillow_with_metadata(mode, image_format, settings):
    assert_decoding_matches_pillow(encode_random_image(mode, image_format, **settings))


@pytest.mark.parametrize(
    ("mode", "image_format", "settings"),
    [
        ("1", "BMP", {}),
        ("L", "PNG", {"transparency": 128}),
        ("P", "GIF", {"transparency": 0}),
        ("RGB", "PNG", create_png_text("XML:com.adobe.xmp", XMP, is_compressed=True)),
    ],
)
def test_variants_that_tensorflow_misreads_are_rejected(mode, image_format, settings):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"cannot decode a {image_format}"):
        decode_upright(encode_random_image(mode, image_format, **settings))


def validate_boxes(boxes):
    valid_inputs, conditions = serving.prepare_inputs({"boxes": boxes}, tf.constant([80.0, 60.0]))
    with serving.assert_conditions(conditions):
        return valid_inputs["boxes"]


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0.2, 0.1, 1.01, 0.7], "fractions"),
        ([10, 10, 400, 300], "far beyond"),
        ([-np.inf, 10, 40, 30], "not finite"),
        ([40, 10, 20, 30], "inverted"),
    ],
)
def test_invalid_boxes_are_rejected_as_in_python(box, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        validate_boxes(tf.constant([box], tf.float32))
    image = InputImage(Image.new("RGB", (80, 60)))
    with pytest.raises(InputError, match=message):
        inputs.validate_boxes_in_image(inputs.convert_to_detections([box]), image)


def test_boxes_that_overshoot_slightly_are_clipped():
    assert validate_boxes(tf.constant([[-2.0, 0, 85, 61]])).numpy().tolist() == [[0, 0, 80, 60]]
    assert validate_boxes(tf.zeros((0, 4))).shape == (0, 4)

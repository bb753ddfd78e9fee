"""Reads what TensorFlow's decoders ignore in an image file: orientation, palette and transparency.

Every function takes the encoded file as a scalar string tensor, and uses only graph operations.
"""

import tensorflow as tf

from visrel.layers.core import Tensor

_ORIENTATION_TAG = 0x0112
_LONG_TYPE = 4
# The TIFF header of an EXIF block in a JPEG, PNG or WebP file. In RE2, \C matches any byte.
_EXIF_PATTERN = r"(?:Exif\x00\x00|eXIf|EXIF\C{4})(II\*\x00|MM\x00\*)"
_XMP_ORIENTATION_PATTERN = r'tiff:Orientation(?:="|>)([0-9])'
# PNG text chunks that may contain an orientation, but are hexadecimal or compressed.
_ENCODED_METADATA_PATTERN = (
    r"(Raw profile type exif\x00|zTXtXML:com\.adobe\.xmp|XML:com\.adobe\.xmp\x00\x01)"
)
_MATCH_MARKER = "<start of match>"
_GIF_CONTROL_BLOCK = b"\x21\xf9\x04"
_PNG_COLOR_KEY_PATTERN = r"\x00\x00\x00[\x02\x06](tRNS)"
_PNG_PALETTE_COLOR_TYPE = 3
_BMP_FILE_HEADER_BYTES = 14
_BMP_BITFIELDS = 3
_BMP_BGR_MASKS = bytes.fromhex("0000ff00 00ff0000 ff000000")


def find_unsupported_variants(encoded: Tensor, orientation: Tensor) -> dict[str, Tensor]:
    """Maps each variant that TensorFlow would misread to whether the file is of that variant."""
    header = _convert_to_integers(encoded, 70)
    has_standard_masks = tf.reduce_all(header[54:66] == list(_BMP_BGR_MASKS))
    is_plain_bmp = (
        (header[14] >= 40)
        & tf.reduce_any(header[28] == [8, 24, 32])
        & ((header[30] == 0) | ((header[30] == _BMP_BITFIELDS) & has_standard_masks))
    )
    gif_palette_size = header[10] // 128 * 3 * 2 ** (header[10] % 8 + 1)
    gif_blocks = _slice_bytes(encoded, 13 + gif_palette_size, 1 << 16)
    # The extensions of the first frame end at its image descriptor, which starts with a comma.
    gif_extensions = tf.strings.split(b"\0" + gif_blocks, b"\0,", maxsplit=1)[0]
    gif_flags = _convert_to_integers(_get_bytes_after(gif_extensions, _GIF_CONTROL_BLOCK), 1)[0]
    png = tf.where(has_signature(encoded, b"\x89PNG"), encoded, "")
    has_color_key = _find_pattern(png, _PNG_COLOR_KEY_PATTERN) != ""
    has_encoded_metadata = _find_pattern(png, _ENCODED_METADATA_PATTERN) != ""
    return {
        "a BMP file that is compressed, or has other than 8, 24 or 32 bits per pixel": (
            has_signature(encoded, b"BM") & ~is_plain_bmp
        ),
        "a GIF file with transparency": has_signature(encoded, b"GIF") & (gif_flags % 2 == 1),
        "a PNG file with a transparent color instead of an alpha channel": (
            has_color_key & (header[25] != _PNG_PALETTE_COLOR_TYPE)
        ),
        "a PNG file whose orientation is in an encoded text chunk": (
            has_encoded_metadata & (orientation < 0)
        ),
    }


def has_signature(encoded: Tensor, signature: bytes) -> Tensor:
    return _slice_bytes(encoded, 0, len(signature)) == signature


def correct_bmp_channels(encoded: Tensor, pixels: Tensor) -> Tensor:
    """Applies the palette to `(height, width, channels)` pixels, or drops a padding channel."""
    header = _convert_to_integers(encoded, 70)
    entries = _slice_bytes(encoded, _BMP_FILE_HEADER_BYTES + header[14], 1024)
    palette = tf.cast(tf.reshape(_convert_to_integers(entries, 1024), (256, 4))[:, 2::-1], tf.uint8)
    has_alpha = (header[30] == _BMP_BITFIELDS) & (header[14] >= 56) & (header[69] > 0)
    return tf.cond(
        header[28] == 8,
        lambda: tf.gather(palette, tf.cast(pixels[..., 0], tf.int32)),
        lambda: pixels[..., : tf.where(has_alpha, 4, 3)],
    )


def read_orientation(encoded: Tensor) -> Tensor:
    """Returns the EXIF orientation, or else the XMP orientation, or else a negative number."""
    tiff = _convert_to_integers(_find_pattern(encoded, _EXIF_PATTERN), 1 << 16)
    little_endian = tf.cast(tiff[0] == ord("I"), tf.int32)

    def read_uint16(offset: Tensor) -> Tensor:
        high, low = offset + little_endian, offset + 1 - little_endian
        return 256 * tf.gather(tiff, high % (1 << 16)) + tf.gather(tiff, low % (1 << 16))

    ifd_offset = read_uint16(6 - 2 * little_endian)
    entry_offsets = ifd_offset + 2 + 12 * tf.range(read_uint16(ifd_offset))
    is_long = read_uint16(entry_offsets + 2) == _LONG_TYPE
    values = read_uint16(entry_offsets + tf.where(is_long, 10 - 2 * little_endian, 8))
    is_orientation = read_uint16(entry_offsets) == _ORIENTATION_TAG
    exif_orientation = tf.reduce_max(tf.where(is_orientation, values, -1))
    xmp_digit = _convert_to_integers(_find_pattern(encoded, _XMP_ORIENTATION_PATTERN), 1)[0]
    return tf.where(exif_orientation >= 0, exif_orientation, xmp_digit - ord("0"))


def _find_pattern(encoded: Tensor, pattern: str) -> Tensor:
    """Returns `encoded` from the start of the first match's group, or "" if there is no match."""
    marked = tf.strings.regex_replace(encoded, pattern, _MATCH_MARKER + r"\1", replace_global=False)
    return _get_bytes_after(marked, _MATCH_MARKER)


def _get_bytes_after(encoded: Tensor, separator: str | bytes) -> Tensor:
    return tf.concat([tf.strings.split(encoded, separator, maxsplit=1), ["", ""]], axis=0)[1]


def _convert_to_integers(encoded: Tensor, length: int) -> Tensor:
    """Returns the first `length` bytes as int32 values, padded with zeros."""
    return tf.cast(tf.io.decode_raw(encoded, tf.uint8, fixed_length=length), tf.int32)


def _slice_bytes(encoded: Tensor, start: Tensor | int, length: int) -> Tensor:
    return tf.strings.substr(encoded, tf.minimum(start, tf.strings.length(encoded)), length)

"""Keeps the padding of a batch of differently sized images out of each image's features.

A convolution reads zeros beyond an image's edge. In a padded batch it would read the features of
the padding instead, unless they are zeroed before every layer that reads neighboring cells.
"""

from keras import ops

from visrel.backbones.ops import Shape
from visrel.layers.core import Tensor


def compute_cell_mask(pixels: Tensor, build_shape: Shape) -> Tensor | None:
    """Returns `(batch_size, height, width, 1)` booleans, which are False for pixels of -1.

    Returns None if there can be no padding: for one image, or if `build_shape` has a fixed size.
    """
    if pixels.shape[0] == 1 or build_shape[1] is not None:
        return None
    return ops.not_equal(pixels[..., :1], -1)


def downsample_cell_mask(cell_mask: Tensor | None, stride: int, offset: int = 0) -> Tensor | None:
    """With `offset` 0 the size is rounded up, and with `stride - 1` it is rounded down."""
    if cell_mask is None or stride == 1:
        return cell_mask
    return cell_mask[:, offset::stride, offset::stride]


def zero_padding_cells(feature_maps: Tensor, cell_mask: Tensor | None) -> Tensor:
    if cell_mask is None:
        return feature_maps
    return feature_maps * ops.cast(cell_mask, feature_maps.dtype)

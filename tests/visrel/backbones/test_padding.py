import keras
import numpy as np
import pytest

from data.sequence import stack_with_padding
from visrel.backbones.resnet import ResNet50
from visrel.backbones.small import SmallBackbone
from visrel.backbones.vgg import VGG16


@pytest.mark.parametrize(
    "create_backbone",
    [SmallBackbone, lambda: VGG16(5), lambda: ResNet50(2)],
    ids=["small", "vgg", "resnet"],
)
def test_features_of_an_image_do_not_depend_on_the_other_image_sizes(create_backbone):
    rng, backbone = np.random.default_rng(0), create_backbone()
    backbone(keras.Input((None, None, 3)))
    for weight in backbone.weights:
        if weight.name in ("bias", "offset"):
            weight.assign(rng.normal(size=weight.shape))
    images = [rng.uniform(0, 255, (*size, 3)).astype("f") for size in ((17, 32), (30, 19), (8, 9))]
    batch = stack_with_padding([{"image": image} for image in images], ragged_axis_count=2)
    for image, actual in zip(images, backbone(batch["image"]).numpy(), strict=True):
        features, expected = backbone(image[None])[0].numpy(), np.zeros_like(actual)
        expected[: features.shape[0], : features.shape[1]] = features
        np.testing.assert_allclose(actual, expected, atol=1e-4 * features.max())

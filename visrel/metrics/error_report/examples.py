"""Shows an image's ground truth next to its predictions. Boxes and names are HTML overlays."""

from collections.abc import Iterable, Sequence
from string.templatelib import Template

import numpy as np
from PIL import Image

from data.common.visualization import PALETTE, Color
from data.store import Store
from visrel.metrics.error_analysis import Annotation, Cause, ImageOutcomes, LabeledBox
from visrel.metrics.error_report.markup import encode_data_url

_MAX_IMAGE_SIZE = 640
_MASK_ALPHA = 150


def render_image_styles(store: Store, image_indices: Iterable[int]) -> list[Template]:
    """Embeds each image once, as the background of a CSS class, however often it is shown."""
    rules = []
    for index in sorted(set(image_indices)) if store.has_images else ():
        image = store.read_image(index)
        image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
        rules.append(t".image-{index}{{background-image:url({encode_data_url(image, 'jpeg')})}}")
    return rules


def render_names(names: Sequence[str]) -> list[Template]:
    """Renders a class name, or a triplet with its predicate in italics."""
    return [
        t"<i><bdi>{name}</bdi></i> " if index == 1 else t"<bdi>{name}</bdi> "
        for index, name in enumerate(names)
    ]


def get_cause_class(cause: Cause | None) -> str:
    """Returns the CSS class that sets the color of `cause`. None is a correct prediction."""
    return cause.name.lower() if cause else "correct"


def render_cause(cause: Cause | None, suffix: str = "") -> Template:
    return t'<span class="cause {get_cause_class(cause)}">{cause or "correct"}{suffix}</span>'


def render_example(image: ImageOutcomes, store: Store, unit: str) -> Template:
    """Each table row has a layer of the same index in both panels. Layer 0 is the overview."""
    scene = store[image.image_index]
    # A split without pixels may have no image sizes.
    size = scene.size if scene.width else tuple(scene.boxes[:, 2:].max(axis=0, initial=1).tolist())
    ground_truths = [outcome.ground_truth for outcome in image.outcomes]
    predictions = [outcome.prediction for outcome in image.outcomes]
    # The masks of several queries would hide each other, so they have no overview.
    has_masks = predictions[0].masks is not None
    names = dict.fromkeys(box.name for entry in ground_truths + predictions for box in entry.boxes)
    colors = {name: PALETTE[index % len(PALETTE)] for index, name in enumerate(names)}

    def render_panel(
        title: str, annotations: list[Annotation], extra_annotations: Sequence[Annotation] = ()
    ) -> Template:
        distinct_boxes = {(box.box, box.name): box for entry in annotations for box in entry.boxes}
        overview = [_render_box(box, size, colors[box.name]) for box in distinct_boxes.values()]
        layers = [_render_overlays(entry, size) for entry in (*annotations, *extra_annotations)]
        divs = [t"<div>{layer}</div>" for layer in (layers[0] if has_masks else overview, *layers)]
        return t"""<figure><figcaption>{title}</figcaption>
        <div class="panel image-{image.image_index}" style="--ratio:{size[0] / size[1]:.5f}">{divs}
        </div></figure>"""

    rows = [
        t"""<tr tabindex="0"><td>{render_names(outcome.ground_truth.names)}</td>
        <td>{render_cause(outcome.cause)}</td><td>{render_names(outcome.prediction.names)}
        <span class="muted">{outcome.detail}</span></td></tr>"""
        for outcome in image.outcomes
    ]
    top_entries = [
        t'<li tabindex="0">{render_names(entry.names)}</li>' for entry in image.top_predictions
    ]
    top_list = (
        t'<div class="top"><span class="muted">Top predictions</span><ol>{top_entries}</ol></div>'
    )
    truncation = f", {len(rows)} listed" if len(rows) < image.total_count else ""
    return t"""<article class="example {"masks" if has_masks else "boxes"}">
    <h4><bdi>{scene.name}</bdi> <span class="muted">
    {image.miss_count:,} of {image.total_count:,} {unit} missed{truncation}</span></h4>
    <div class="columns">
    {render_panel("Ground truth", ground_truths)}
    {render_panel("Prediction", predictions, image.top_predictions)}</div>
    <table><tbody>{rows}</tbody></table>{top_list if top_entries else ""}</article>"""


def _render_overlays(annotation: Annotation, image_size: Sequence[float]) -> list[Template]:
    """Renders the boxes and masks of one row, with one color for each role."""
    overlays = [_render_box(box, image_size, PALETTE[box.role]) for box in annotation.boxes]
    if annotation.masks is not None:
        # The smaller mask is drawn last, so that it stays visible.
        for role in np.argsort(-annotation.masks.sum(axis=(1, 2))):
            pixels = (annotation.masks[role, ..., None] * (*PALETTE[role], _MASK_ALPHA)).astype(
                np.uint8
            )
            overlays.append(t'<img alt="" src="{encode_data_url(Image.fromarray(pixels), "png")}">')
    return overlays


def _render_box(box: LabeledBox, image_size: Sequence[float], color: Color) -> Template:
    x1, y1, x2, y2 = np.clip(np.divide(box.box, np.tile(image_size, 2)), 0, 1).tolist()
    style = f"inset:{y1:.1%} {1 - x2:.1%} {1 - y2:.1%} {x1:.1%};--color:rgb{color}"
    return t'<div class="box role-{box.role}" style="{style}"><bdi>{box.name}</bdi></div>'

"""Inspects SSAS: saccades along a chain, each iteration's attention, and the learned shifts."""

import itertools

import numpy as np
from PIL import Image

from data import images
from data.common import visualization
from data.errors import InputError
from data.sequence import Arrays, stack_with_padding
from referring_relationships.batches import get_query_inputs
from referring_relationships.config import Options
from referring_relationships.inference import HeatmapModel
from referring_relationships.layers import AttentionShifts
from referring_relationships.model import ROLES
from referring_relationships.regions import convert_heatmaps_to_boxes
from referring_relationships.results import LocatedChain, LocatedEntity, draw_heatmap_panel
from visrel.model_definition import Run
from visrel.results import InputImage

_SHIFTS_PER_ROW = 5
_SHIFT_PANEL_SIZE = 112


class ShiftInspector:
    """Raises `InputError` on construction if the run has no attention shifts."""

    def __init__(self, run: Run[Options]) -> None:
        if not run.options.has_shifts:
            raise InputError("This run has no shifts: it needs --model ssas and some --iterations.")
        self._options = run.options
        self._predicates = run.vocabulary.predicates
        self._layer: AttentionShifts = run.get_submodel("shifts")
        self._model = run.get_or_create_resource(HeatmapModel)

    def follow_chain(
        self, image: InputImage, triplets: np.ndarray, names: list[str], threshold: float
    ) -> LocatedChain:
        """Attends to the first entity, and shifts along each predicate to the next one.

        Args:
            triplets: `(num_links, 3)` ids, where each object is the next row's subject.
            names: the `2 * num_links + 1` alternating entity and predicate names.
        """
        initial_attention = self._compute_iterations(image.content, triplets)["attention"][:, 0]
        attention, shifts = [initial_attention[0, 0]], []
        for predicate, target in zip(triplets[:, 1], initial_attention[:, 1], strict=True):
            kernels = self._layer.gather_kernels(predicate[None])
            inputs = np.stack([attention[-1]] * 2)[None]
            shifted = self._layer.apply_shifts(inputs, kernels)[0, 0]
            shifts.append(np.tanh(shifted))
            attention.append(shifts[-1] * target)
        heatmaps = np.tanh(attention)
        boxes, scores = map(np.asarray, convert_heatmaps_to_boxes(heatmaps, threshold))
        columns = names[::2], heatmaps, boxes * (image.content.size * 2), scores
        entities = list(map(LocatedEntity.from_arrays, *columns, strict=True))
        return LocatedChain(image, entities, list(zip(names[1::2], shifts, strict=True)))

    def draw_iterations(self, image: Image.Image, triplets: np.ndarray) -> Image.Image:
        """Draws a row per query and role: the initial attention, then each shift and attention."""
        outputs = self._compute_iterations(image, triplets)
        canvas = visualization.Canvas(image, 200)
        rows = []
        for attention, shifts in zip(np.tanh(outputs["attention"]), outputs["shifts"], strict=True):
            for index, (role, color) in enumerate(zip(ROLES, visualization.PALETTE, strict=False)):
                panels = [(attention[0, index], color, f"{role}, initial")]
                for number, shift in enumerate(shifts[:, index], start=1):
                    panels.append((shift, (255, 255, 255), f"shift {number}"))
                    panels.append((attention[number, index], color, f"{role} {number}"))
                drawn_panels = [draw_heatmap_panel(canvas, *panel) for panel in panels]
                rows.append(visualization.stack_horizontally(drawn_panels))
        return visualization.stack_vertically(rows)

    def draw_shifts(self) -> Image.Image:
        """Draws where each predicate, and its inverse, moves a Gaussian at the image center."""
        axis = np.linspace(-2, 2, self._options.heatmap_size, dtype=np.float32)
        gaussian = np.exp(-(axis[:, None] ** 2 + axis**2) / 2) / np.float32(2 * np.pi)
        inputs = np.broadcast_to(gaussian, (len(self._predicates), 2, *gaussian.shape))
        kernels = self._layer.gather_kernels(np.arange(len(self._predicates)))
        shifted = np.asarray(self._layer.apply_shifts(inputs, kernels))
        canvas = visualization.Canvas(Image.new("RGB", (8, 8), "silver"), _SHIFT_PANEL_SIZE)
        captions = "to the object", "to the subject"
        tiles = []
        for name, heatmaps in zip(self._predicates, shifted, strict=True):
            panels = [
                draw_heatmap_panel(canvas, heatmap / max(heatmap.max(), 1e-12), color, caption)
                for heatmap, color, caption in zip(
                    heatmaps, visualization.PALETTE[1::-1], captions, strict=True
                )
            ]
            tile = visualization.stack_horizontally(panels)
            tiles.append(visualization.add_caption(tile, name, size=18))
        rows = itertools.batched(tiles, _SHIFTS_PER_ROW, strict=False)
        return visualization.stack_vertically(list(map(visualization.stack_horizontally, rows)))

    def _compute_iterations(self, image: Image.Image, triplets: np.ndarray) -> Arrays:
        """Returns each query's `attention` and `shifts`; see `AttentionShifts`."""
        pixels = images.resize_to_square(image, self._options.input_dim)
        inputs = self._model.call_backbone({"image": pixels[None]})
        inputs |= stack_with_padding([get_query_inputs(triplets)])
        return {name: batch[0] for name, batch in self._model.call_shift_layer(inputs).items()}

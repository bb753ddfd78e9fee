"""Compares heatmaps with ground-truth masks.

Inputs have shape `(num_queries, size * size)`, and each metric has shape `(num_queries,)`.
"""

import math
from collections.abc import Iterable

import numpy as np

from data.sequence import Arrays

_EPSILON = 1e-7


def compute_mask_iou(masks: np.ndarray, predicted_masks: np.ndarray) -> np.ndarray:
    intersection = (masks * predicted_masks).sum(-1)
    return intersection / (np.maximum(masks, predicted_masks).sum(-1) + _EPSILON)


def fill_bounding_boxes(masks: np.ndarray) -> np.ndarray:
    """Returns, for each mask, the mask of the smallest rectangle that contains it."""
    size = math.isqrt(masks.shape[-1])
    grids = masks.reshape(-1, size, size)

    def fill_span(is_occupied: np.ndarray) -> np.ndarray:
        return (is_occupied.cumsum(-1) > 0) & (is_occupied[:, ::-1].cumsum(-1)[:, ::-1] > 0)

    rows, columns = fill_span(grids.max(axis=2)), fill_span(grids.max(axis=1))
    return (rows[:, :, None] & columns[:, None, :]).reshape(masks.shape)


def compute_threshold_metrics(masks: np.ndarray, heatmaps: np.ndarray, threshold: float) -> Arrays:
    predicted_masks = heatmaps > np.float32(threshold)
    true_positives = (masks * predicted_masks).sum(-1)
    iou = compute_mask_iou(masks, predicted_masks)
    return {
        "iou": iou,
        "precision": true_positives / (predicted_masks.sum(-1) + _EPSILON),
        "recall": true_positives / (masks.sum(-1) + _EPSILON),
        "iou_acc": (iou > 0.5).astype(np.float32),
        "iou_bbox": compute_mask_iou(masks, fill_bounding_boxes(predicted_masks)),
    }


def compute_saliency_metrics(masks: np.ndarray, heatmaps: np.ndarray) -> Arrays:
    """Computes KL divergence, correlation and histogram intersection, which need no threshold."""
    mask_density, heatmap_density = (
        values / (values.sum(-1, keepdims=True) + _EPSILON) for values in (masks, heatmaps)
    )
    centered_masks, centered_heatmaps = (
        values - values.mean(-1, keepdims=True) for values in (masks, heatmaps)
    )
    log_ratio = np.log(_EPSILON + mask_density / (_EPSILON + heatmap_density))
    covariance = (centered_masks * centered_heatmaps).mean(-1)
    return {
        "kl": (mask_density * log_ratio).sum(-1),
        "cc": covariance / (masks.std(-1) * heatmaps.std(-1) + _EPSILON),
        "sim": np.minimum(mask_density, heatmap_density).sum(-1),
    }


def compute_all_metrics(
    masks: np.ndarray, heatmaps: np.ndarray, thresholds: Iterable[float]
) -> Arrays:
    """Returns every metric, with keys such as `iou_0.5` and `kl`."""
    threshold_metrics = {
        f"{name}_{threshold:g}": values
        for threshold in thresholds
        for name, values in compute_threshold_metrics(masks, heatmaps, threshold).items()
    }
    return threshold_metrics | compute_saliency_metrics(masks, heatmaps)

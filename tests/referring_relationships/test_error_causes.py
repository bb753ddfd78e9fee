"""Hand-worked cases for the causes of missed queries, on a 4x4 grid."""

import numpy as np
import pytest

from data.scene import Scene
from data.vocabulary import Vocabulary
from referring_relationships.error_causes import QueryErrorAnalysis
from referring_relationships.queries import get_scene_queries
from visrel.metrics.error_analysis import Cause


@pytest.mark.parametrize(
    ("subject_cells", "expected"),
    [
        ([0, 1, 2], {}),
        ([0], {Cause.POOR_LOCALIZATION: 1}),
        ([4, 5, 6, 7], {Cause.WRONG_CLASS: 1}),
        ([8, 9, 10, 11], {Cause.WRONG_INSTANCE: 1}),
        ([12, 13], {Cause.BOX_NOT_FOUND: 1}),
        ([], {Cause.BOX_NOT_FOUND: 1}),
    ],
)
def test_missed_query_has_expected_cause(subject_cells, expected):
    grid_rows = [[0, 10 * row, 39, 10 * row + 9] for row in range(3)]
    scene = Scene.from_lists("a", (40, 40), grid_rows, [0, 1, 0], [(0, 0, 1)])
    queries = get_scene_queries(scene, 4)
    heatmaps = queries.masks.copy()
    heatmaps[0, 0] = np.isin(np.arange(16), subject_cells)
    analysis = QueryErrorAnalysis(Vocabulary.from_names(["person", "horse"], ["ride"]), 4, 0.5)
    analysis.update_state(0, scene, queries, heatmaps)
    assert analysis.cause_counts == expected

import numpy as np
import pytest

from visrel.knowledge.pair_table import PairTable


@pytest.mark.parametrize("seed", range(5))
def test_sparse_table_equals_dense_counts_in_every_form(seed):
    rng = np.random.default_rng(seed)
    entries = rng.integers([6, 3, 6], size=(rng.integers(40), 3))
    expected = np.zeros((6, 6, 3), np.int32)
    np.add.at(expected, tuple(entries.T[[0, 2, 1]]), 1)
    table = PairTable.from_counts(entries, 6, 3)
    for priors in (table.to_priors("counts"), {"counts": expected}):
        np.testing.assert_array_equal(PairTable.from_priors(priors, "counts").to_dense(), expected)
    selected = table.select_classes(np.array([4, -1, 0])).to_dense()
    np.testing.assert_array_equal(selected[::2, ::2], expected[np.ix_([4, 0], [4, 0])])
    assert not selected[1].any()
    assert not selected[:, 1].any()

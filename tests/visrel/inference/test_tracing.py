import threading

import numpy as np
import pytest

from visrel.inference.tracing import BOXES, trace_function


@pytest.mark.parametrize("invalid_argument", [np.zeros(3, np.float32), "text"])
def test_invalid_argument_does_not_block_other_threads(invalid_argument):
    double = trace_function(lambda boxes: 2 * boxes, BOXES)
    assert double(np.ones((1, 4))).sum() == 8
    with pytest.raises(TypeError):
        double(invalid_argument)
    results = []
    thread = threading.Thread(target=lambda: results.append(double(np.ones((2, 4)))), daemon=True)
    thread.start()
    thread.join(timeout=10)
    assert [result.sum() for result in results] == [16]

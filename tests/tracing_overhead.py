"""Most of the suite's time goes to tracing the graphs of very small models."""

import gc

from tensorflow.python.util import tf_stack


def reduce_tracing_overhead():
    """Affects no computed value. TensorFlow's errors then omit where an op was created."""
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)

"""Training one model after another in a process whose memory stays level."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry


@contextmanager
def disposable_graphs() -> Iterator[None]:
    """Free the graphs that are traced inside. None of them may be differentiated afterwards.

    Each trace of a `tf.custom_gradient` enters a registry for the life of the process, and keeps its whole graph and
    model alive. `clear_session` does not reach that registry, and it has no public way to remove an entry.
    """

    def is_news(record: logging.LogRecord) -> bool:  # TensorFlow takes each new model for a needless retracing.
        return "triggered tf.function retracing" not in record.getMessage()

    known = set(gradient_registry.list())
    tf.get_logger().addFilter(is_news)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_news)
        for name in set(gradient_registry.list()) - known:
            if name.startswith("CustomGradient-"):
                del gradient_registry._registry[name]
        gc.collect()

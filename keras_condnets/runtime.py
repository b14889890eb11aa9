"""The machine and the process: what the hardware can do, prefetching, and TensorFlow's memory."""

import gc
import logging
import os
import platform
import re
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__ as instructions
from tensorflow.python.framework.ops import gradient_registry
from tensorflow.python.util._pywrap_util_port import IsMklEnabled as uses_onednn


def hardware_name() -> str:
    if gpus := tf.config.list_physical_devices("GPU"):
        return f"{len(gpus)} x {tf.config.experimental.get_device_details(gpus[0]).get('device_name', 'GPU')}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"


def has_bfloat16() -> bool:
    """Whether that type is native here. Emulated, a convolution takes over ten times as long as in float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        return bool(tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) >= (8, 0))
    return bool(instructions["AVX512BF16"])


def stalls_on_one_image() -> bool:
    """Without AVX-512, oneDNN convolves a batch of one in its reference kernel, a hundred times slower than two."""
    avx2_only = instructions["AVX2"] and not instructions["AVX512F"]
    return bool(avx2_only and uses_onednn() and not tf.config.get_visible_devices("GPU"))


T = TypeVar("T")


def ahead(items: Generator[T, None, None], depth: int = 2) -> Generator[T, None, None]:
    """`items`, made in a thread of their own. It also closes them, since GDAL's files belong to one thread."""
    with ThreadPoolExecutor(1) as thread:
        waiting = deque(thread.submit(next, items, None) for _ in range(depth))
        try:
            while (item := waiting.popleft().result()) is not None:
                waiting.append(thread.submit(next, items, None))
                yield item
        finally:
            for future in waiting:
                future.cancel()
            thread.submit(items.close).result()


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

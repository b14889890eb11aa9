"""The machine and the process: what the hardware can do, prefetching, and TensorFlow's memory.

Every use of another library's private names is here. Each only saves time or memory, so each has a fallback.
"""

import gc
import logging
import os
import platform
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any


def _private(module: str, name: str, fallback: Any) -> Any:
    """A name that any release of its library may move, or `fallback` if that has happened."""
    try:
        return attrgetter(name)(import_module(module))
    except ImportError, AttributeError:
        return fallback


def _cpu_has(instructions: str) -> bool:
    return bool(_private("numpy._core._multiarray_umath", "__cpu_features__", {}).get(instructions))


def _gpus() -> list[dict[str, Any]]:
    import tensorflow as tf

    return [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]


def hardware_name() -> str:
    if gpus := _gpus():
        return f"{len(gpus)} x {gpus[0].get('device_name', 'GPU')}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"


def has_bfloat16() -> bool:
    """Whether that type is native here. Emulated, a convolution takes over ten times as long as in float32."""
    if gpus := _gpus():
        return bool(gpus[0].get("compute_capability", (0, 0)) >= (8, 0))
    return _cpu_has("AVX512BF16")


def stalls_on_one_image() -> bool:
    """Without AVX-512, oneDNN convolves a batch of one in its reference kernel, a hundred times slower than two."""
    uses_onednn = _private("tensorflow.python.util._pywrap_util_port", "IsMklEnabled", lambda: True)
    return bool(_cpu_has("SSE2") and not _cpu_has("AVX512F") and uses_onednn() and not _gpus())


def prefetch[T](items: Generator[T], depth: int = 2) -> Generator[T]:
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


def mapped[T, U](function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U]:
    """`map` in threads, in order. Unlike an executor's, it takes only as many items as keep the threads busy."""
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[U]]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) >= 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def disposable_graphs() -> Iterator[None]:
    """Free the graphs that are traced inside. None of them may be differentiated afterwards.

    Each trace of a `tf.custom_gradient` enters a registry for the life of the process, and keeps its whole graph and
    model alive. `clear_session` does not reach that registry, and it has no public way to remove an entry.
    """

    def keep(record: logging.LogRecord) -> bool:  # TensorFlow takes each new model for a needless retracing.
        return "triggered tf.function retracing" not in record.getMessage()

    registry = _private("tensorflow.python.framework.ops", "gradient_registry._registry", {})
    known, logger = set(registry), logging.getLogger("tensorflow")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
        for name in set(registry) - known:
            if name.startswith("CustomGradient-"):
                del registry[name]
        gc.collect()

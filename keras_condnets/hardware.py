"""What this machine is, and where TensorFlow is slow on it."""

import os
import platform
import re
from pathlib import Path

import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__ as instructions
from tensorflow.python.util._pywrap_util_port import IsMklEnabled as uses_onednn


def name() -> str:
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

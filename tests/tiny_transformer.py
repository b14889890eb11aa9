"""A transformer of four blocks with made-up weights, which stands in for DINOv2."""

import hashlib

import numpy as np

from keras_condnets.models.backbones import BACKBONES
from keras_condnets.models.backbones.dinov2 import Transformer, dinov2

WIDTH = 8


def made_up_tensors():
    """In the names and layouts of the published files."""
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 1370, WIDTH)}
    affine = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    for block in (f"encoder.layer.{i}" for i in range(4)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            affine[f"{block}.attention.{part}"] = (WIDTH, WIDTH)
        affine |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        affine |= {f"{block}.norm{i}": (WIDTH,) for i in (1, 2)}
        shapes |= {f"{block}.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    for name, shape in affine.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.05 if len(s) == 4 else 0.5, s).astype("float32") for name, s in shapes.items()}


TENSORS = made_up_tensors()


def register(name, folder, monkeypatch):
    """Make it the backbone of this name, and return the file of its weights."""
    from safetensors.numpy import save_file  # Every test imports this file, and the JAX environment lacks that.

    save_file(TENSORS, path := folder / f"{name}.safetensors")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(BACKBONES, name, dinov2(Transformer(WIDTH, 2, 4), "tests/vit", digest))
    return path

"""The layers on a GPU, beside hand-written JAX: KERAS_BACKEND=jax python benchmarks/gpu.py [nsl] [normalization] [vit]

Every time is of a forward and backward pass under `jax.jit`. It needs no TensorFlow.
"""

import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from timing import Rows, milliseconds, print_tables

from keras_condnets import layers, models

Pass = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function, and the arguments by which it is differentiated."""
QUEUED = 20
"""Passes that are launched before one is waited for, as in training."""
SIMILARITY = {
    "digits": ((256, 12, 12, 121), 11),
    "wide": ((16, 128, 128, 64), 11),
    "thin": ((32, 256, 256, 16), 5),
    "deep": ((32, 56, 56, 256), 3),
}


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape)


def timed(passes: Mapping[str, Pass]) -> dict[str, float]:
    def compiled(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], object]:
        def both_ways(arguments: tuple[Any, ...], upstream: jax.Array) -> Any:
            outputs, pull_back = jax.vjp(function, *arguments)
            return outputs, pull_back(upstream)

        result = jax.eval_shape(function, *arguments)
        upstream = normal(*result.shape).astype(result.dtype)
        return partial(lowered_to_run, jax.jit(both_ways).lower(arguments, upstream), arguments, upstream)

    def lowered_to_run(lowered: Any, *arguments: Any) -> Callable[[], object]:
        run = lowered.compile()

        def queue() -> None:
            for _ in range(QUEUED - 1):
                run(*arguments)
            jax.block_until_ready(run(*arguments))

        return queue

    with ThreadPoolExecutor() as threads:  # Compiling takes far longer than the passes.
        runs = {name: threads.submit(compiled(*one)) for name, one in passes.items()}
    return {name: time / QUEUED for name, time in milliseconds({k: run.result() for k, run in runs.items()}).items()}


def compared(own: Pass, peers: Mapping[str, Pass]) -> list[str]:
    times = timed({"": own, **peers})
    best = min(peers, key=times.__getitem__)
    return [f"{times['']:.2f}", f"{times[best]:.2f} ({best})", f"{times[best] / times['']:.1f}x"]


def of_layer(layer: keras.Layer, inputs: Any) -> Pass:
    layer(inputs) if not layer.built else None
    weights, fixed = ([v.value for v in part] for part in (layer.trainable_variables, layer.non_trainable_variables))
    return lambda weights, inputs: layer.stateless_call(weights, fixed, inputs, training=True)[0], (weights, inputs)


def unit_features(x: jax.Array) -> jax.Array:
    centered = x - x.mean((1, 2), keepdims=True)
    return centered * jax.lax.rsqrt(jnp.square(centered).sum(-1, keepdims=True) + 1e-6)


def neighbors(u: jax.Array, size: int) -> list[jax.Array]:
    radius, (_, height, width, _) = size // 2, u.shape
    padded = jnp.pad(u, [(0, 0), (radius, radius), (radius, radius), (0, 0)])
    corners = [corner for corner in itertools.product(range(size), repeat=2) if corner != (radius, radius)]
    return [padded[:, top : top + height, left : left + width] for top, left in corners]


def shifts(x: jax.Array, size: int) -> jax.Array:
    u = unit_features(x)
    return jnp.stack([(u * neighbor).sum(-1) for neighbor in neighbors(u, size)], -1)


def patches(x: jax.Array, size: int) -> jax.Array:
    u = unit_features(x)
    return (u[..., None, :] * jnp.stack(neighbors(u, size), -2)).sum(-1)


def nsl() -> Rows:
    yield ["Case", "Input", "Size", "Layer, ms", "Fastest peer, ms", "Speed-up"]
    for case, (shape, size) in SIMILARITY.items():
        layer, x = layers.NeighborhoodSimilarity(size), normal(*shape)
        np.testing.assert_allclose(jax.jit(layer)(x[:1]), jax.jit(shifts, static_argnums=1)(x[:1], size), atol=2e-3)
        peers = {peer.__name__: (partial(peer, size=size), (x,)) for peer in (shifts, patches)}
        yield [case, " x ".join(map(str, shape)), size, *compared((layer, (x,)), peers)]


def modulated(x: jax.Array, z: jax.Array, kernel: jax.Array, groups: int | None) -> jax.Array:
    """Batch normalisation without `groups`."""
    parts, axes = (x.reshape(*x.shape[:3], groups, -1), (1, 2, 4)) if groups else (x, (0, 1, 2))
    parts = (parts - parts.mean(axes, keepdims=True)) * jax.lax.rsqrt(parts.var(axes, keepdims=True) + 1e-3)
    scale, shift = jnp.split((z @ kernel)[:, None, None], 2, -1)
    return parts.reshape(x.shape) * (1 + scale) + shift


def normalization() -> Rows:
    yield ["Kind", "Features", "Layer, ms", "Peer, ms", "Speed-up"]
    for shape, kind in itertools.product([(32, 256, 256, 32), (64, 56, 56, 256)], ["batch", "group"]):
        x, z, groups = normal(*shape), normal(shape[0], 32), 8 if kind == "group" else None
        own = of_layer(layers.ConditionalNormalization(kind, groups=groups), [x, z])
        peer = partial(modulated, groups=groups), (x, z, normal(32, 2 * shape[-1]))
        yield [kind, " x ".join(map(str, shape)), *compared(own, {"by hand": peer})]


def transformer(weights: dict[str, Any], images: jax.Array, attention: str) -> jax.Array:
    """DINOv2-small's arithmetic in bfloat16."""
    weights = jax.tree.map(lambda weight: weight.astype("bfloat16"), weights)

    def norm(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype("float32")).astype(x.dtype) * scale + shift

    x = jax.lax.conv(images.astype("bfloat16").transpose(0, 3, 1, 2), weights["patches"], (14, 14), "VALID")
    x = jnp.pad(x.reshape(len(x), 384, -1).mT, [(0, 0), (1, 0), (0, 0)])
    x = x + weights["positions"][: x.shape[1]]
    for (qkv, projection, up, down), biases, vectors in weights["blocks"]:
        heads = jnp.split((norm(x, *vectors[:2]) @ qkv + biases[0]).reshape(*x.shape[:2], 18, 64), 3, 2)
        mixed = jax.nn.dot_product_attention(*heads, implementation=attention).reshape(x.shape)
        x += (mixed @ projection + biases[1]) * vectors[2]
        x += (jax.nn.gelu(norm(x, *vectors[3:5]) @ up + biases[2], approximate=False) @ down + biases[3]) * vectors[5]
    return x.mean(1)


def vit() -> Rows:
    yield ["Batch", "Model, ms", "Fastest peer, ms", "Speed-up"]
    keras.config.set_dtype_policy("mixed_bfloat16")
    shapes = [(384, 1152), (384, 384), (384, 1536), (1536, 384)]
    block = [normal(*shape) / 40 for shape in shapes], [normal(shape[1]) for shape in shapes], [normal(384)] * 6
    weights = {"patches": normal(384, 3, 14, 14), "positions": normal(1370, 384), "blocks": [block] * 12}
    for batch, side in [(64, 224), (16, 448)]:
        images, model = normal(batch, side, side, 3), models.classifier(2, weights=None, input_size=side)
        peers = {way: (partial(transformer, attention=way), (weights, images)) for way in ("xla", "cudnn")}
        yield [f"{batch} x {side} px", *compared(of_layer(model, images), peers)]
    keras.config.set_dtype_policy("float32")


if __name__ == "__main__":
    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}, Keras {keras.__version__}\n")
    print_tables([nsl, normalization, vit])

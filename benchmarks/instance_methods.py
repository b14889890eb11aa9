"""Boundaries, distances and flows as ways to part touching objects, from three heads on one U-Net.

python benchmarks/instance_methods.py DATA [--steps 1200] [--model FILE.keras]

DATA has one class of instances. The scores are those of a fifth of its training images, which are not trained on.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import ops
from scipy import ndimage
from skimage.segmentation import watershed as queued_watershed
from timing import print_table

import keras_condnets as kc
from keras_condnets.tasks import losses, watershed
from keras_condnets.tasks.instances import Instances, compare_objects
from keras_condnets.tasks.task import stack
from keras_condnets.types import Array, Tensor

TASK = Instances(kc.layers.Description("instances", ("background", "object", "boundary")))
SIDE, BATCH, FLOW_STEPS, SPECK = 96, 8, 30, 12


def with_targets(image: Array, numbers: Array) -> Array:
    """Three bands, the boundary's class, the relative depth, and a unit vector towards the object's centre."""
    depth, deepest = watershed.depths(numbers)
    places, counts = np.indices(numbers.shape), np.maximum(np.bincount(numbers.ravel()), 1)
    flows = np.stack([(np.bincount(numbers.ravel(), axis.ravel()) / counts)[numbers] - axis for axis in places], -1)
    flows /= np.maximum(np.linalg.norm(flows, axis=-1, keepdims=True), 1)
    maps = np.dstack([depth / deepest, flows]) * (numbers > 0)[..., None]
    return np.dstack([image, TASK.encode(numbers, numbers.shape, numbers.shape), maps]).astype(np.float32)


def batches(examples: list[Array]) -> Iterator[tuple[Array, Array]]:
    random = np.random.default_rng(0)
    while True:
        chosen = [examples[i] for i in random.integers(len(examples), size=BATCH)]
        corners = [random.integers(np.subtract(example.shape[:2], SIDE)) for example in chosen]
        batch = np.stack([e[y : y + SIDE, x : x + SIDE] for e, (y, x) in zip(chosen, corners, strict=True)])
        yield batch[..., :3] * random.uniform(0.8, 1.2, (BATCH, 1, 1, 3)).astype(np.float32), batch[..., 3:]


def loss(targets: Tensor, outputs: Tensor) -> Tensor:
    classes = TASK.loss(TASK.losses[0], targets[..., :1], ops.softmax(outputs[..., :3]), np.ones(3, np.float32))
    depth = keras.losses.binary_crossentropy(targets[..., 1:2], outputs[..., 3:4], from_logits=True)
    flows = ops.mean((targets[..., 2:] - outputs[..., 4:]) ** 2, axis=-1)
    return classes + losses.weighted_mean(3 * depth + 6 * flows, ops.ones_like(depth))


def by_boundaries(probabilities: Array, outputs: Array) -> Array:
    return TASK.flood(probabilities)


def by_boundaries_with_a_queue(probabilities: Array, outputs: Array) -> Array:
    interior = probabilities[..., 1]
    return queued_watershed(-interior, ndimage.label(interior >= 0.5)[0], mask=TASK.is_foreground(probabilities))


def by_distances(probabilities: Array, outputs: Array) -> Array:
    depth = outputs[..., 3]  # As log-odds.
    return queued_watershed(-depth, ndimage.label(depth >= 0)[0], mask=TASK.is_foreground(probabilities))


def by_flows(probabilities: Array, outputs: Array) -> Array:
    foreground, flows = TASK.is_foreground(probabilities), np.moveaxis(outputs[..., 4:], -1, 0).copy()
    places, last = np.array(np.nonzero(foreground), float), np.subtract(foreground.shape, 1)[:, None]
    for _ in range(FLOW_STEPS):
        places = np.clip(places + [ndimage.map_coordinates(flow, places, order=1) for flow in flows], 0, last)
    ends, arrivals = tuple(np.rint(places).astype(int)), np.zeros(foreground.shape, np.int32)
    np.add.at(arrivals, ends, 1)
    numbers = np.zeros_like(arrivals)
    numbers[foreground] = ndimage.label(ndimage.binary_dilation(arrivals > 2), np.ones((3, 3)))[0][ends]
    return numbers


def rows(model: keras.Model, validation: kc.data.Dataset) -> Iterator[list[object]]:
    outputs = [model.predict(validation.image(i)[None], verbose=0)[0] for i in range(len(validation))]
    for method in (by_boundaries, by_boundaries_with_a_queue, by_distances, by_flows):
        stats, seconds = [], 0.0
        for i, output in enumerate(outputs):
            probabilities, began = np.asarray(ops.softmax(output[..., :3])), time.process_time()
            found = method(probabilities, output) * TASK.is_foreground(probabilities)
            seconds += time.process_time() - began
            found *= (np.bincount(found.ravel()) >= SPECK)[found]
            stats.append(compare_objects(found, validation.target(i))[0])
        scores = TASK.scores(stack(stats))
        shown = (f"{100 * (scores[name] or 0):.1f}" for name in TASK.rankings)
        yield [method.__name__[3:].replace("_", " "), *shown, f"{1e3 * seconds / len(outputs):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--model", type=Path, help="Where to keep the trained network, or to find it again.")
    arguments = parser.parse_args()
    train, validation, *_ = kc.data.split(kc.data.load(arguments.data), validation=0.2)
    if arguments.model and arguments.model.exists():
        model = keras.saving.load_model(arguments.model, compile=False)
    else:
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_bfloat16")
        unet = kc.models.unet(6, widths=(8, 24, 48, 64))
        model = keras.Model(unet.input, keras.layers.Identity(dtype="float32")(unet.get_layer("crop").output))
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, arguments.steps)), loss)
        examples = [with_targets(train.image(i), train.target(i)) for i in range(len(train))]
        model.fit(batches(examples), steps_per_epoch=arguments.steps, verbose=2, shuffle=False)
        if arguments.model:
            model.save(arguments.model)
    print_table(["Method", "F-score", "Panoptic quality", "AJI", "CPU ms an image"], rows(model, validation))


if __name__ == "__main__":
    main()

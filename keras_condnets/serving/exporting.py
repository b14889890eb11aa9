"""Writing a model as a numbered version for TF Serving."""

from pathlib import Path

import keras
import tensorflow as tf

from keras_condnets import zoo
from keras_condnets.files import PathLike, staged


def export(model: zoo.ModelLike, folder: PathLike) -> Path:
    """Write `model` as the next version in `folder`, and return that version's path."""
    model = zoo.as_model(model)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serving_default",
        lambda image: {"probabilities": model(image, training=False)},
        [tf.TensorSpec(model.inputs[0].shape, "float32", name="image")],
    )
    versions = [int(path.name) for path in Path(folder).glob("*") if path.name.isdecimal()]
    target = Path(folder, str(max(versions, default=0) + 1))
    with staged(target) as draft:
        archive.write_out(str(draft), verbose=False)
    return target

"""Predicting on files, folders and arrays."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_condnets import data, zoo
from keras_condnets.errors import InputError
from keras_condnets.files import PathLike, refuse_to_overwrite, staged
from keras_condnets.inference.predictor import Predictor
from keras_condnets.tasks.task import Array


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    probability: float
    probabilities: Array


def predict(
    model: zoo.ModelLike, inputs: PathLike | Sequence[PathLike], out: PathLike | None = None, overwrite: bool = False
) -> list[Prediction]:
    """Classify image files and folders of them. With `out`, also write `predictions.csv` there."""
    predictor = Predictor(zoo.as_model(model))
    given = [Path(path) for path in (inputs if isinstance(inputs, list | tuple) else [inputs])]  # type: ignore[arg-type]
    paths = [file for path in given for file in (data.find_images(path) if path.is_dir() else [path])]
    if not paths:
        raise InputError(f"No images in {', '.join(map(str, given))}.")
    if out is not None:
        refuse_to_overwrite(Path(out, "predictions.csv"), overwrite=overwrite)
    images = ((data.read_image(path, channels=predictor.channels), None) for path in paths)
    results = []
    for path, probabilities in zip(paths, predictor.probabilities(images), strict=True):
        best = int(predictor.task.decide(probabilities))
        name = predictor.task.description.class_names[best]
        results.append(Prediction(path, name, float(probabilities[best]), probabilities))
    if out is not None:
        with staged(Path(out, "predictions.csv")) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            rows = [(*map(data.spreadsheet_text, (str(r.path), r.label)), f"{r.probability:.6f}") for r in results]
            csv.writer(file).writerows([("path", "label", "probability"), *rows])
    return results

"""What a model is for: each task's targets, loss, decoding and metrics."""

import keras

from keras_condnets.models import describe
from keras_condnets.tasks.classification import Classification
from keras_condnets.tasks.detection import Detection
from keras_condnets.tasks.instances import Instances
from keras_condnets.tasks.multilabel import MultiLabel
from keras_condnets.tasks.regression import Regression
from keras_condnets.tasks.segmentation import Segmentation
from keras_condnets.tasks.task import IGNORE, Tally, Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Segmentation, Detection, Instances, Regression, MultiLabel)
}


def task_of(model: keras.Model) -> Task:
    description = describe(model)
    return TASKS[description.task](description)


__all__ = [
    "IGNORE",
    "TASKS",
    "Classification",
    "Detection",
    "Instances",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "Tally",
    "Task",
    "task_of",
]

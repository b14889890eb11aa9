"""Classification, segmentation and detection: each one's targets, loss, decoding and metrics."""

import keras

from keras_condnets.models import describe
from keras_condnets.tasks.classification import Classification
from keras_condnets.tasks.detection import Detection
from keras_condnets.tasks.segmentation import Segmentation
from keras_condnets.tasks.task import IGNORE, Tally, Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Segmentation, Detection)}


def task_of(model: keras.Model) -> Task:
    description = describe(model)
    return TASKS[description.task](description)


__all__ = ["IGNORE", "TASKS", "Classification", "Detection", "Segmentation", "Tally", "Task", "task_of"]

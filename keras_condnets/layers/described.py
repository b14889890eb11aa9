"""What a model needs to say about itself, kept in a layer because attributes do not survive saving."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

import keras
import numpy as np

from keras_condnets.errors import InputError, unknown
from keras_condnets.layers.sensor import Sensor
from keras_condnets.types import Array, Shape, Tensor

FORMAT = 2
"""Format 1 lacks some fields of `Description`, and their defaults say what it meant."""
SEEN = "seen_images.npy"
TaskName: TypeAlias = Literal["classification", "segmentation", "detection"]


@dataclass(frozen=True)
class Description:
    """All that is needed to use a model, apart from its graph and weights.

    Attributes:
        task: What the output means.
        class_names: One name for each channel of the output.
        threshold: The probability from which the second of two classes, or a detected point, counts.
        input_size: The side to which a classifier resizes, or of the crops on which a dense model was trained.
        image_size: Working scale of a dense model, as the length in pixels of an image's longer side.
        pixel_size: Working scale in metres per pixel. A classifier's patch spans `input_size` such pixels.
        grid: Tiles must start on multiples of this many pixels to give the whole image's answer.
        halo: The margin in pixels that a tile needs for that. `None` if the model looks at the whole image.
        point_radius: In pixels at working scale: how near two detections may be, and a match to its true point.
        bands: The bands of a file, counted from 1, that the model was trained on, if they were chosen.
        value_range: The values of a file that stood for black and white in training, if they were given.
        sensors: Without `value_range`, the ranges of the training images that had more than 8 bits, the widest first.
        crop: The side of the central square that a classifier sees of each image, if not all of it.
        preprocessing: What was done to every training image, such as "equalized". Only evaluation does it again.
    """

    task: TaskName
    class_names: tuple[str, ...]
    threshold: float = 0.5
    input_size: int | None = None
    image_size: int | None = None
    pixel_size: float | None = None
    grid: int = 1
    halo: int | None = None
    point_radius: int = 5
    bands: tuple[int, ...] | None = None
    value_range: tuple[float, float] | None = None
    preprocessing: str | None = None
    sensors: tuple[Sensor, ...] = ()
    crop: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))
        for name in ("bands", "value_range"):  # JSON gives them back as lists.
            object.__setattr__(self, name, getattr(self, name) and tuple(getattr(self, name)))
        object.__setattr__(self, "sensors", tuple(Sensor(**x) if isinstance(x, dict) else x for x in self.sensors))
        if self.task not in get_args(TaskName):
            raise unknown("task", self.task, get_args(TaskName))
        if len(set(self.class_names)) != len(self.class_names):
            raise InputError(f"`class_names` must all differ. Received: {list(self.class_names)}")
        if not 0 < self.threshold < 1:
            raise InputError(f"`threshold` must lie between 0 and 1. Received: {self.threshold}")
        for name in ("input_size", "image_size", "pixel_size", "point_radius", "crop"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"`{name}` must be positive. Received: {value}")

    def require_raw_images(self) -> None:
        """Raise unless the model is for images as they come. Preprocessing looks at a whole image, and not a tile."""
        if self.preprocessing:
            raise InputError(
                f"This model was trained on {self.preprocessing} images, and would answer wrongly for others. Train it "
                "without data.appearance, on files that you have preprocessed if you wish."
            )


def numbered(count: int) -> tuple[str, ...]:
    """The class names of a model that was given none."""
    return tuple(map(str, range(count)))


@keras.saving.register_keras_serializable(package="keras_condnets")
class Described(keras.layers.Layer):
    """Passes its input on unchanged, and carries a `Description` through saving and loading.

    Attributes:
        seen: The sorted digests of the images that the model's weights were trained on, as far as they are known.
    """

    def __init__(self, description: Description, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.description = description
        self.seen: Array = np.zeros(0, np.uint64)

    def call(self, images: Tensor) -> Tensor:
        return images

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format": FORMAT, "description": asdict(self.description)}

    def save_assets(self, folder: str) -> None:
        if len(self.seen):
            np.save(Path(folder, SEEN), self.seen)

    def load_assets(self, folder: str | None) -> None:
        if folder and Path(folder, SEEN).exists():
            self.seen = np.load(Path(folder, SEEN))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if (found := config.pop("format")) not in (1, FORMAT):
            raise InputError(f"This model has format {found}, and this release reads {FORMAT}. Upgrade keras-condnets.")
        return cls(Description(**config.pop("description")), **config)

"""What a model needs to say about itself, kept in a layer because attributes do not survive saving."""

import reprlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_condnets.errors import InputError, require_count, require_type, unknown
from keras_condnets.layers.feature_summary import FeatureSummary
from keras_condnets.layers.input_statistics import NOTHING, InputStatistics, updated
from keras_condnets.layers.sensor import Sensor, ValueRange
from keras_condnets.layers.slicing import Slicing, as_slicing
from keras_condnets.storage import check_format, write_array
from keras_condnets.types import Array, Shape, Tensor

FORMAT = 2
"""Format 1 lacks some fields of `Description`, and their defaults say what it meant."""
SEEN, SUMMARY = "seen_images.npy", "novelty.npz"
type TaskName = str
OUTPUT_RANKS: dict[TaskName, int] = {}
"""Of each task's output. Every subclass of `tasks.Task` enters its own."""
MOST_CLASSES, MOST_CHANNELS, LONGEST_SIDE = 100_000, 4096, 2**16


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
        grid: Tiles must start on multiples of this many pixels to give the whole image's prediction.
        halo: The margin in pixels that a tile needs for that. `None` if the model looks at the whole image.
        point_radius: In pixels at working scale: how near two detections may be, and a match to its true point.
        bands: The bands of a file, counted from 1, that the model was trained on, if they were chosen.
        value_range: The values of a file that stood for black and white in training, if they were given.
        sensors: Without `value_range`, the ranges of the training images that had more than 8 bits, the widest first.
        crop: The side of the central square that a classifier sees of each image, if not all of it.
        preprocessing: What was done to every training image, such as "equalized". Only evaluation does it again.
        input_range: What the model's input takes for black and white, if stock `fit` taught it other than 0..255.
        frozen_statistics: Whether training ended with batch normalisation on its moving statistics. The weights then
            depend on those, so fine-tuning must keep them.
        diameter: In pixels at working scale: that of a disc with the median area of the objects it was trained on.
        slicing: How volumes are cut into images, if the model was trained on volumes.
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
    input_range: ValueRange | None = None
    frozen_statistics: bool = field(default=False, repr=False)  # Predictions, and so fingerprints, ignore it.
    slicing: Slicing | None = None
    diameter: float | None = None

    def __post_init__(self) -> None:
        store = partial(object.__setattr__, self)  # As plain, hashable values, from NumPy's types or JSON's lists.
        if self.task not in list(OUTPUT_RANKS):
            raise unknown("task", self.task, OUTPUT_RANKS)
        store("class_names", as_class_names(self.class_names))
        store("threshold", _number("threshold", self.threshold, 0, 1))
        store("point_radius", _number("point_radius", self.point_radius, 0, LONGEST_SIDE))
        if self.diameter is not None:
            store("diameter", _number("diameter", self.diameter, 0, LONGEST_SIDE))
        if self.pixel_size is not None:
            store("pixel_size", _number("pixel_size", self.pixel_size, 1e-12, 1e6))
        for name in ("input_size", "image_size", "crop", "grid", "halo"):
            if (value := getattr(self, name)) is not None or name == "grid":
                store(name, _count(name, value, LONGEST_SIDE, least=0 if name == "halo" else 1))
        if self.bands is not None:
            store("bands", tuple(_count("bands", band, LONGEST_SIDE) for band in _items("bands", self.bands)))
        for name in ("value_range", "input_range"):
            if (value := getattr(self, name)) is not None:
                store(name, ends := tuple(_number(name, end, -np.inf, np.inf) for end in _items(name, value)))
                if len(ends) != 2 or ends[0] >= ends[1]:
                    raise InputError(f"Expected `{name}` as (black, white), with black below white. Received: {ends}")
        store("sensors", tuple(Sensor(**x) if isinstance(x, dict) else x for x in _items("sensors", self.sensors)))
        for sensor in self.sensors:
            require_type("sensors", sensor, Sensor, "a list of `Sensor`")
        store("slicing", as_slicing(self.slicing))
        require_type("preprocessing", self.preprocessing, str | None, "text")
        require_type("frozen_statistics", self.frozen_statistics, bool, "True or False")

    def require_raw_images(self) -> None:
        """Raise unless the model is for images as they come. Preprocessing looks at a whole image, and not a tile."""
        if self.preprocessing:
            raise InputError(
                f"This model was trained on {self.preprocessing} images, and would be wrong on others. Train it "
                "without data.appearance, on files that you have preprocessed if you wish."
            )


def numbered(count: int) -> tuple[str, ...]:
    """The class names of a model that was given none."""
    require_count("num_classes", count, MOST_CLASSES)
    return tuple(map(str, range(count)))


def as_class_names(values: Iterable[object]) -> tuple[str, ...]:
    names = tuple(map(str, _items("class_names", values)))
    if len(set(names)) != len(names):
        raise InputError(f"`class_names` must all differ. Received: {reprlib.repr(list(names))}")
    return names


def _items(name: str, values: Any) -> tuple[Any, ...]:
    is_list = np.iterable(values) and not isinstance(values, str | bytes)
    if not is_list or len(items := tuple(islice(values, MOST_CLASSES + 1))) > MOST_CLASSES:
        raise InputError(f"Expected `{name}` as a list of at most {MOST_CLASSES:,}. Received: {reprlib.repr(values)}")
    return items


def _number(name: str, value: Any, low: float, high: float) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in (int, float) or not low < value < high:
        raise InputError(f"`{name}` must be a number between {low:g} and {high:g}. Received: {reprlib.repr(value)}")
    return value


def _count(name: str, value: Any, most: int, least: int = 1) -> int:
    require_count(name, int(value) if isinstance(value, float) and value.is_integer() else value, most, least)
    return int(value)


@keras.saving.register_keras_serializable(package="keras_condnets")
class Described(keras.layers.Layer):
    """Passes its input on unchanged, and carries a `Description` through saving and loading.

    In training it notes the size and range of its input, by which `models.describe` amends that description.

    Attributes:
        fixed: The fields that the user set, which are not amended.
        seen: The sorted digests of the images that the model's weights were trained on, as far as they are known.
        summary: Of the training features. It is in force only while the model's weights are those that it names.
        watching: Whether it takes those notes. It is copied with the layer, and true again after loading.
    """

    def __init__(self, description: Description, fixed: Iterable[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})  # Half precision would round the range, or overflow.
        self.description, self.fixed, self.watching = description, frozenset(fixed), True
        self.seen: Array = np.zeros(0, np.uint64)
        self.summary: FeatureSummary | None = None
        self._earlier: Array = NOTHING
        # Hidden from Keras's tracking, so that it is no weight: not counted, not exported, and not in `get_weights`.
        self._state: keras.Variable
        state = keras.Variable(NOTHING, trainable=False, autocast=False, aggregation="only_first_replica", name="note")
        object.__setattr__(self, "_state", state)

    @property
    def variables(self) -> list[keras.Variable]:
        """TensorFlow finds the variables that a step changes by itself. Other backends must be told."""
        return [] if keras.backend.backend() == "tensorflow" else [self._state]

    @property
    def note(self) -> Array:
        """The state of `InputStatistics`. One that was loaded or copied holds until the layer is fitted again."""
        state = np.array(self._state.numpy())
        return state if InputStatistics.of(state) else self._earlier

    @note.setter
    def note(self, state: Array) -> None:
        self._earlier = state
        self._state.assign(NOTHING)

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        if training is True and self.watching and len(images.shape) == 4:
            self._state.assign(updated(keras.ops.convert_to_tensor(self._state), images))
        return images

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"format": FORMAT, "description": asdict(self.description), "fixed": sorted(self.fixed)}
        return {**super().get_config(), **own}

    def save_own_variables(self, store: Any) -> None:
        if InputStatistics.of(self.note):
            store["note"] = self.note

    def load_own_variables(self, store: Any) -> None:
        self.note = np.array(store["note"]) if len(store.keys()) else NOTHING

    def save_assets(self, folder: str) -> None:
        if len(self.seen):
            write_array(Path(folder, SEEN), self.seen)
        if self.summary:
            self.summary.write(Path(folder, SUMMARY))

    def load_assets(self, folder: str | None) -> None:
        if folder and Path(folder, SEEN).exists():
            self.seen = np.load(Path(folder, SEEN))
        if folder and Path(folder, SUMMARY).exists():
            self.summary = FeatureSummary.read(Path(folder, SUMMARY))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        check_format(config.pop("format"), "This model", FORMAT)
        return cls(Description(**config.pop("description")), **config)

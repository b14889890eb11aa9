"""TensorFlow Datasets builders for the published layouts. Importing this module registers them.

>>> import keras_condnets.data.builders
>>> config = tfds.download.DownloadConfig(manual_dir="downloads/DRIVE")
>>> tfds.load("drive", split="test", download_and_prepare_kwargs={"download_config": config})
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from keras_condnets.data.dataset import Dataset
from keras_condnets.data.loading import load
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.public import LAYOUTS
from keras_condnets.data.targets.mask_values import BINARY
from keras_condnets.errors import import_extra
from keras_condnets.tasks import TASKS

if TYPE_CHECKING:
    import tensorflow_datasets as tfds
else:
    tfds = import_extra("tensorflow_datasets", "tfds")

_COLUMNS = ("name", "domain", "group")


class LayoutBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes what `data.load` reads from the layout that has the builder's name.

    An example has `image` (HWC, 0..255), its target, and `name`, `domain` and `group` as text. The target is `label`,
    `mask` (HW1 class indices, with 255 where nothing is scored) or `points` (n x 2, as x and y).
    """

    VERSION = tfds.core.Version("1.0.0")
    CHANNELS: ClassVar[int] = 3
    PIXELS: ClassVar[type[np.generic]] = np.uint8
    CLASSES: ClassVar[tuple[str, ...] | None] = BINARY

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.layout = LAYOUTS[cls.name]
        cls.MANUAL_DOWNLOAD_INSTRUCTIONS = cls.layout.instructions

    def _info(self) -> Any:
        role = TASKS[self.layout.task].target
        targets = {
            "label": tfds.features.ClassLabel(names=self.CLASSES),
            "mask": tfds.features.Image(shape=(None, None, 1)),
            "points": tfds.features.Tensor(shape=(None, 2), dtype=np.float32),
        }
        image = tfds.features.Image(shape=(None, None, self.CHANNELS), dtype=self.PIXELS)
        features = {"image": image, role: targets[role]} | {column: tfds.features.Text() for column in _COLUMNS}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", role),
            homepage=self.layout.homepage,
            metadata=tfds.core.MetadataDict(),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[str, dict[str, Any]]]]:
        root = self.layout.find(Path(dl_manager.manual_dir))
        self.info.metadata["folder"] = str(root.resolve())
        # The published splits are written as they are, whatever they divide.
        options = DataOptions(task=self.layout.task, drop_leaks=True)
        dataset = load(self.layout.list(root, options), options, class_names=self.CLASSES, channels=self.CHANNELS)
        splits = dataset.table["split"].replace("", "train")
        return {split: self._generate_examples(dataset.select(splits == split)) for split in splits.unique()}

    def _generate_examples(self, dataset: Dataset) -> Iterator[tuple[str, dict[str, Any]]]:
        role = TASKS[dataset.task].target
        for i, row in enumerate(dataset.table[list(_COLUMNS)].to_dict("records")):
            image = dataset.image(i)
            if self.PIXELS is np.uint8:
                image = image.round()
            target = dataset.target(i)[..., None] if role == "mask" else dataset.target(i)
            yield row["name"], row | {"image": image.astype(self.PIXELS), role: target}


class Drive(LayoutBuilder):
    """DRIVE: blood vessels in 40 fundus photographs (Staal et al. 2004)."""


class Stare(LayoutBuilder):
    """STARE: blood vessels in 20 fundus photographs (Hoover et al. 2000)."""


class ChaseDb1(LayoutBuilder):
    """CHASE_DB1: blood vessels in both eyes of 14 children (Fraz et al. 2012)."""


class Inria(LayoutBuilder):
    """Inria Aerial Image Labeling: buildings in five cities (Maggiori et al. 2017)."""


class TcgaTils(LayoutBuilder):
    """TCGA-TILs: patches of stained tissue, with and without tumour-infiltrating lymphocytes."""

    CLASSES = ("til-negative", "til-positive")


class CellTracking(LayoutBuilder):
    """The Cell Tracking Challenge: the centres of cells in 2-D time-lapse microscopy."""

    CHANNELS, PIXELS, CLASSES = 1, np.float32, None  # Many sequences have 16 bits.


class Dsb2018(LayoutBuilder):
    """The 2018 Data Science Bowl: the centres of nuclei under many microscopes (Caicedo et al. 2019)."""

    CLASSES = None

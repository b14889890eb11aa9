"""Time the reading of CT volumes of 512 x 512 voxels a slice, beside nibabel and pydicom on the same files.

python benchmarks/volumes.py [SLICES...]
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from timing import print_table

from keras_condnets import data
from keras_condnets.data.images import source


def write_files(folder: Path, depth: int) -> None:
    rows, columns = np.indices((512, 512)) - 256
    radius = np.repeat(np.hypot(rows, columns)[..., None], depth, axis=-1)
    values = np.where(radius < 200, np.random.default_rng(0).integers(0, 80, radius.shape), -1000).astype(np.int16)
    for name, array in (("image", values), ("mask", (radius < 50).astype(np.uint8))):
        nibabel.save(nibabel.Nifti1Image(array, np.diag([0.7, 0.7, 2, 1])), folder / f"{name}.nii.gz")
    (folder / "manifest.csv").write_text("image,mask\nimage.nii.gz,mask.nii.gz\n")
    (folder / "series").mkdir()
    for k in range(depth):
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality, file.PixelSpacing = pydicom.uid.CTImageStorage, "CT", [0.7, 0.7]
        file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, 2 * k], [1, 0, 0, 0, 1, 0]
        file.RescaleSlope, file.RescaleIntercept = 1, -1024
        file.set_pixel_data((values[..., k] + 1024).astype(np.uint16), "MONOCHROME2", 16)
        file.save_as(folder / "series" / f"{k}.dcm", enforce_file_format=True)


def cpu_seconds(run: Callable[[], object]) -> float:
    """The least of three runs, none of which finds a volume decoded already."""
    times = []
    for _ in range(3):
        source._decoded.cache_clear()
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def rows(folder: Path, depth: int) -> Iterator[list[object]]:
    def by_nibabel(*names: str) -> object:
        return [np.asarray(nibabel.load(folder / f"{name}.nii.gz").dataobj) for name in names]

    def by_pydicom() -> object:
        files = sorted(map(pydicom.dcmread, (folder / "series").iterdir()), key=lambda x: x.ImagePositionPatient[2])
        return np.stack([pydicom.pixels.apply_modality_lut(file.pixel_array, file) for file in files])

    write_files(folder, depth)
    for name, ours, theirs in [
        ("`read_volume`, NIfTI", lambda: data.read_volume(folder / "image.nii.gz"), lambda: by_nibabel("image")),
        ("`load`, with its mask", lambda: data.load(folder / "manifest.csv"), lambda: by_nibabel("image", "mask")),
        ("`read_volume`, DICOM series", lambda: data.read_volume(folder / "series"), by_pydicom),
    ]:
        seconds = cpu_seconds(ours)
        yield [name, depth, f"{seconds:.2f}", f"{seconds / cpu_seconds(theirs):.2f}"]


def all_rows(depths: list[int]) -> Iterator[list[object]]:
    for depth in depths:
        with tempfile.TemporaryDirectory() as folder:
            yield from rows(Path(folder), depth)


if __name__ == "__main__":
    print_table(
        ["What", "Slices", "CPU seconds", "Times the library's"], all_rows([*map(int, sys.argv[1:])] or [40, 400])
    )

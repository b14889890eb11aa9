"""DICOM series: frames that stack into a volume. Their positions order them, never their names or numbers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_condnets.data.images.dicom import (
    DICOM,
    count_frames,
    dicom_library,
    frame_values,
    groups_of,
    of_frame,
    read_header,
)
from keras_condnets.data.images.volume import Volume, require_volume_size
from keras_condnets.errors import InputError, naming
from keras_condnets.types import Array

UNEVEN = 0.25
"""How far a slice may lie from its place in an even stack, as a share of the distance between slices."""
_SAME_DIRECTION = 0.01
_TO_RAS = np.diag([-1, -1, 1, 1])
"""DICOM's axes point to the left and the posterior."""


class _Frame(NamedTuple):
    path: Path
    number: int
    series: tuple[object, ...]
    directions: Array
    """In its columns, a step along a row and one down a column, in millimetres."""
    position: Array
    thickness: float


class Series(NamedTuple):
    """The files of a stack of frames, and whether those are several and evenly spaced."""

    files: tuple[Path, ...]
    is_even: bool


def is_dicom(path: Path) -> bool:
    """By its content, since scanners often give no suffix. A DICOMDIR only lists other files."""
    with suppress(OSError):
        if path.is_file() and not path.name.upper().startswith("DICOMDIR"):
            with path.open("rb") as file:
                return DICOM.recognises(path, file.read(132))
    return False


def find_series(files: Iterable[Path]) -> list[Series]:
    """The stacks among these files, each within one folder. Files that state no position are in none."""
    frames = []
    for path in filter(is_dicom, files):
        with suppress(InputError), dicom_library():  # A file that does not open fails later, by itself.
            frames += _frames(path, read_header(path))
    found: dict[tuple[Path, ...], bool] = {}
    for stack in _stacks(frames):
        names = tuple(sorted({frame.path for frame in stack}))
        found[names] = names not in found and len(stack) > 2 and not _unevenness(stack)
    return [Series(*pair) for pair in found.items()]


def read_series(files: Sequence[Path]) -> Volume:
    datasets, frames = {}, []
    for path in files:
        with naming(path.name), dicom_library() as pydicom:
            datasets[path] = pydicom.dcmread(path)
            if not (found := _frames(path, datasets[path])):
                raise InputError("It states no position, orientation and spacing, so it is no part of a volume.")
            frames += found
    if len(stacks := _stacks(frames)) != 1:
        raise InputError(f"Expected one DICOM series in one orientation. Received {len(stacks)}. Give each a folder.")
    if problem := _unevenness(stack := stacks[0]):
        raise InputError(problem)
    first = datasets[stack[0].path]
    require_volume_size((first.Columns, first.Rows, len(stack)))
    values = None
    for i, frame in enumerate(stack):
        with naming(frame.path.name), dicom_library() as pydicom:
            dataset = datasets[frame.path]
            image = frame_values(pydicom.pixels.pixel_array(dataset, index=frame.number), dataset, frame.number)
            values = np.empty((len(stack), *np.atleast_3d(image).shape), np.float32) if values is None else values
            values[i] = np.atleast_3d(image)
            if dataset.PhotometricInterpretation == "MONOCHROME1":
                values[i] *= -1
    assert values is not None
    affine = np.eye(4)
    affine[:3] = np.column_stack([stack[0].directions, _step(stack), stack[0].position])
    return Volume(
        values.swapaxes(0, 2), _TO_RAS @ affine, "ct" if first.get("Modality") == "CT" else "mri", groups_of(first)
    )


def _frames(path: Path, header: Any) -> list[_Frame]:
    frames, series = [], (path.parent, header.get("SeriesInstanceUID"), header.get("Rows"), header.get("Columns"))
    if (count := count_frames(header)) > max(1, len(header.get("PerFrameFunctionalGroupsSequence") or ())):
        return []
    for number in range(count):
        measures = of_frame(header, number, "PixelMeasuresSequence")
        position = of_frame(header, number, "PlanePositionSequence").get("ImagePositionPatient")
        cosines = of_frame(header, number, "PlaneOrientationSequence").get("ImageOrientationPatient")
        if not (position and cosines and (spacing := measures.get("PixelSpacing"))):
            return []
        directions = np.array(list(cosines), float).reshape(2, 3).T * np.array(list(spacing), float)[::-1]
        thickness = float(measures.get("SliceThickness") or 1)
        frames.append(_Frame(path, number, series, directions, np.array(list(position), float), thickness))
    return frames


def _stacks(frames: list[_Frame]) -> list[list[_Frame]]:
    """The frames of each series and orientation, in order along their normal."""
    found: dict[object, list[list[_Frame]]] = defaultdict(list)
    for frame in frames:
        stacks, allowed = found[frame.series], _SAME_DIRECTION * np.abs(frame.directions).max()
        stack = next((s for s in stacks if np.abs(s[0].directions - frame.directions).max() <= allowed), None)
        if stack is None:
            stacks.append(stack := [])
        stack.append(frame)
    return [_in_order(stack) for stacks in found.values() for stack in stacks]


def _in_order(stack: list[_Frame]) -> list[_Frame]:
    normal = np.cross(*stack[0].directions.T)
    return sorted(stack, key=lambda frame: float(frame.position @ normal))


def _step(stack: list[_Frame]) -> Array:
    """From one slice to the next. Under a tilted gantry, that is not along the normal."""
    if len(stack) > 1:
        return np.asarray((stack[-1].position - stack[0].position) / (len(stack) - 1))
    normal = np.cross(*stack[0].directions.T)
    return np.asarray(normal * stack[0].thickness / (np.linalg.norm(normal) or 1))


def _unevenness(stack: list[_Frame]) -> str:
    """Why no affine describes these frames, if none does."""
    positions, step = np.array([frame.position for frame in stack]), _step(stack)
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if (gaps < 1e-3).any():
        return "Several of its slices share a position, as times or echoes do. Give each volume a folder."
    astray = np.linalg.norm(positions - positions[0] - np.outer(range(len(stack)), step), axis=1)
    if astray.max() > UNEVEN * np.linalg.norm(step):
        return (
            f"Its slices are from {gaps.min():.3g} to {gaps.max():.3g} mm apart. Add the files that are missing, or "
            "resample the series to a NIfTI file."
        )
    return ""

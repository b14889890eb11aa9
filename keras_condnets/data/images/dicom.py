"""DICOM files, through pydicom. The frames of a multi-frame file are its pages."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.data.images.stored import (
    MAX_PAGES,
    MAX_WHOLE_PIXELS,
    TOO_LARGE,
    ArrayImage,
    Format,
    StoredImage,
    version_of,
)
from keras_condnets.data.images.volume import HOUNSFIELD
from keras_condnets.errors import InputError, import_extra
from keras_condnets.types import Array

RADIOGRAPHS = ("CR", "DX", "MG", "XA", "RF", "IO", "PX")
"""Modalities whose images fill the depth that they declare. MRI and PET have no scale of their own."""
KEPT_BYTES = 2**29
"""A smaller file stays in memory while its frames are read. Of a larger one, each frame is looked up anew."""
_SUFFIXES = (".dcm", ".dicom", ".ima")

# Scanners bend the standard in tags that do not bear on the pixels, and a warning could quote a patient's details.
warnings.filterwarnings("ignore", module="pydicom")


@contextmanager
def dicom_library() -> Iterator[Any]:
    """pydicom. It and its decoders share no class of errors, so inside, any is an `InputError`."""
    pydicom = import_extra("pydicom", "dicom")
    try:
        yield pydicom
    except InputError:
        raise
    except pydicom.errors.InvalidDicomError as error:
        raise InputError("It lacks the header of a DICOM file. Export it again, as a standard DICOM file.") from error
    except Exception as error:
        raise InputError(f"Cannot be read as DICOM: {' '.join(str(error).split())[:300].rstrip('.')}.") from error


def read_header(path: Path) -> Any:
    """The file as a pydicom dataset, whose pixels are read when they are first asked for."""
    return _read_header(*version_of(path))


@lru_cache(maxsize=2)  # Every frame asks for it, and it can describe every frame.
def _read_header(path: Path, *version: int) -> Any:
    with dicom_library() as pydicom:
        header = pydicom.dcmread(path, defer_size=2**16)
        frames, syntax = count_frames(header), header.file_meta.TransferSyntaxUID
        least = 8 if syntax.is_compressed else header.Rows * header.Columns * header.BitsAllocated // 8
        if frames * least > path.stat().st_size and not syntax.is_deflated:
            raise InputError(f"The DICOM file is too small for its {frames:,} frame(s) of {header.Rows} rows.")
        return header


def count_frames(header: Any) -> int:
    if "Rows" not in header:
        raise InputError("This DICOM file holds no image, or is cut short.")
    if header.Rows * header.Columns > MAX_WHOLE_PIXELS:
        raise InputError(TOO_LARGE)
    if (frames := int(header.get("NumberOfFrames") or 1)) > MAX_PAGES:
        raise InputError(f"It declares {frames:,} frames. The limit is {MAX_PAGES:,}.")
    return frames


def of_frame(header: Any, frame: int, sequence: str) -> Any:
    """Where a frame's attributes of one kind are: its own functional group, the shared one, or the top level."""
    own, shared = (header.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))
    groups = [own[frame], *shared] if frame < len(own) else shared
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)


def frame_values(stored: Array, header: Any, frame: int) -> Array:
    """A frame's colours, or its values in the modality's units. It is `stored` itself if they are the same."""
    from pydicom import pixels

    if header.PhotometricInterpretation == "PALETTE COLOR":
        return np.asarray(pixels.apply_color_lut(stored, header)[..., :3])
    rescaling = of_frame(header, frame, "PixelValueTransformationSequence")
    if rescaling.get("ModalityLUTSequence"):
        return np.asarray(pixels.apply_modality_lut(stored, rescaling), np.float32)
    slope, intercept = float(rescaling.get("RescaleSlope") or 1), float(rescaling.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float32) * slope + intercept


def groups_of(header: Any) -> tuple[str, ...]:
    return tuple(str(header.get(key) or "") for key in ("PatientID", "StudyInstanceUID"))


@contextmanager
def _open(path: Path, frame: int) -> Iterator[StoredImage]:
    header = read_header(path)
    with dicom_library() as pydicom:
        stored = pydicom.pixels.pixel_array(header if path.stat().st_size < KEPT_BYTES else path, index=frame)
        values, white, declared = frame_values(stored, header, frame), 2.0**header.BitsStored - 1, None
        if header.get("Modality") == "CT" and values.ndim == 2 and stored.itemsize > 1:
            values, declared = values.astype(np.float32).clip(*HOUNSFIELD), HOUNSFIELD
        elif values is stored and stored.dtype.kind == "u" and white != 255:
            declared = (
                (0.0, white) if header.get("Modality") in RADIOGRAPHS or stored.ndim == 3 or white < 255 else None
            )
        spacing = of_frame(header, frame, "PixelMeasuresSequence").get("PixelSpacing") or header.get(
            "ImagerPixelSpacing"
        )
        image = ArrayImage(
            values,
            inverted=header.PhotometricInterpretation == "MONOCHROME1",
            declared_range=declared,
            pixel_size=float(f"{math.sqrt(math.prod(map(float, spacing))) / 1000:.9g}") or None if spacing else None,
            groups=groups_of(header),
        )
    yield image


def _is_dicom(path: Path, start: bytes) -> bool:
    return start[128:132] == b"DICM" or path.suffix.lower() in _SUFFIXES


DICOM = Format(_SUFFIXES, _is_dicom, _open, lambda path: count_frames(read_header(path)))

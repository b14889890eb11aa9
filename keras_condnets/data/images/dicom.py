"""DICOM files, through pydicom. The frames of a multi-frame file are its pages."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from keras_condnets.data.images.stored import MAX_PAGES, MAX_WHOLE_PIXELS, TOO_LARGE, ArrayImage, Format, StoredImage
from keras_condnets.errors import InputError, import_extra

HOUNSFIELD = (-1024.0, 3071.0)
"""The range of every CT image, since its values are absolute."""
RADIOGRAPHS = ("CR", "DX", "MG", "XA", "RF", "IO", "PX")
"""Modalities whose images fill the depth that they declare. MRI and PET have no scale of their own."""
_SUFFIXES = (".dcm", ".dicom", ".ima")

# Scanners bend the standard in tags that do not bear on the pixels, and a warning could quote a patient's details.
warnings.filterwarnings("ignore", module="pydicom")


@contextmanager
def _header(path: Path) -> Iterator[Any]:
    pydicom = import_extra("pydicom", "dicom")
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True)
        if "Rows" not in header:
            raise InputError("This DICOM file holds no image, or is cut short.")
        if header.Rows * header.Columns > MAX_WHOLE_PIXELS:
            raise InputError(TOO_LARGE)
        yield header
    except InputError:
        raise
    except Exception as error:  # pydicom and its decoders share no class of errors.
        raise InputError(f"Cannot be read as DICOM: {' '.join(str(error).split())[:300].rstrip('.')}.") from error


def _frames(path: Path) -> int:
    with _header(path) as header:
        if (frames := int(header.get("NumberOfFrames") or 1)) > MAX_PAGES:
            raise InputError(f"It declares {frames:,} frames. The limit is {MAX_PAGES:,}.")
        return frames


def _of_frame(header: Any, frame: int, sequence: str) -> Any:
    """Where a frame's attributes of one kind are: its own functional group, the shared one, or the top level."""
    own, shared = (header.get(f"{kind}FunctionalGroupsSequence") or [] for kind in ("PerFrame", "Shared"))
    return next((group.get(sequence)[0] for group in [*own[frame : frame + 1], *shared] if group.get(sequence)), header)


@contextmanager
def _open(path: Path, frame: int) -> Iterator[StoredImage]:
    with _header(path) as header:
        from pydicom import dcmread, pixels

        is_deflated = header.file_meta.TransferSyntaxUID.is_deflated  # Its frames cannot be read one by one.
        stored = pixels.pixel_array(dcmread(path) if is_deflated else path, index=frame)
        photometric, white, declared = header.PhotometricInterpretation, 2.0**header.BitsStored - 1, None
        if photometric == "PALETTE COLOR":
            values = pixels.apply_color_lut(stored, header)[..., :3]
        else:
            values = pixels.apply_modality_lut(stored, _of_frame(header, frame, "PixelValueTransformationSequence"))
            values = stored if np.array_equal(values, stored) else values.astype(np.float32)
        if header.get("Modality") == "CT" and values.ndim == 2 and stored.itemsize > 1:
            values, declared = values.astype(np.float32).clip(*HOUNSFIELD), HOUNSFIELD
        elif values is stored and stored.dtype.kind == "u" and white != 255:
            declared = (
                (0.0, white) if header.get("Modality") in RADIOGRAPHS or stored.ndim == 3 or white < 255 else None
            )
        spacing = _of_frame(header, frame, "PixelMeasuresSequence").get("PixelSpacing") or header.get(
            "ImagerPixelSpacing"
        )
        image = ArrayImage(
            values,
            inverted=photometric == "MONOCHROME1",
            declared_range=declared,
            pixel_size=float(f"{math.sqrt(math.prod(map(float, spacing))) / 1000:.9g}") or None if spacing else None,
            groups=tuple(str(header.get(key) or "") for key in ("PatientID", "StudyInstanceUID")),
        )
    yield image


DICOM = Format(
    _SUFFIXES, lambda path, start: start[128:132] == b"DICM" or path.suffix.lower() in _SUFFIXES, _open, _frames
)

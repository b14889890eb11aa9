"""NIfTI-1 and NIfTI-2 files, through nibabel."""

import gzip
import logging
import math
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from keras_condnets.data.images.volume import Volume, require_volume_size
from keras_condnets.errors import InputError, import_extra
from keras_condnets.types import Array

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_MILLIMETRES = {1: 1000, 3: 0.001}
"""In a unit, by its code. A file that names none is in millimetres."""
_MOST_COMPRESSION = 1032
"""Of deflate, whatever the data."""
_GEOMETRY = ("qform_code", "sform_code", "pixdim", "xyzt_units", "srow_x", "srow_y", "srow_z")
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")


def is_nifti(path: Path | str) -> bool:
    return str(path).lower().endswith(NIFTI_SUFFIXES)


def read_nifti(path: Path) -> Volume:
    nibabel = import_extra("nibabel", "nifti")
    nibabel.imageglobals.logger.setLevel(logging.CRITICAL)  # It logs what it mends, and what it then raises.
    with path.open("rb") as raw:
        is_packed = raw.peek(2)[:2] == b"\x1f\x8b"
        file = cast(IO[bytes], gzip.GzipFile(fileobj=raw) if is_packed else raw)
        start = file.read(540)
        kinds = [
            kind for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image) if kind.header_class.may_contain_header(start)
        ]
        if not kinds:
            raise InputError("Not a NIfTI file, or one that is cut short.")
        file.seek(0)
        try:
            image = kinds[0].from_file_map(kinds[0].make_file_map({"image": file}), mmap=False)
        except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError, OverflowError) as error:
            raise InputError(f"Its NIfTI header is damaged: {error}.") from error
        proxy = image.dataobj
        require_volume_size(proxy.shape or (0,))
        if not _holds(path, file if is_packed else None, proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize):
            raise InputError(f"It is cut short, or its header is damaged: it is too small for the shape {proxy.shape}.")
        values = _values(proxy)
        file.read(1)  # At the end, gzip verifies its checksum.
    unit = _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1)
    return Volume(values, np.diag([unit, unit, unit, 1]) @ image.affine, header=image.header)


def _holds(path: Path, unpacked: IO[bytes] | None, length: int) -> bool:
    """Whether the file has so many bytes, before any memory is taken for them. A gzip file ends with their count."""
    size = path.stat().st_size
    if not unpacked or length > size * _MOST_COMPRESSION:
        return length <= size
    with path.open("rb") as file:
        file.seek(size - 4)
        return int.from_bytes(file.read(), "little") == length % 2**32 or unpacked.seek(length) == length


def _values(proxy: Any) -> Array:
    if proxy.dtype.names:
        values = structured_to_unstructured(proxy.get_unscaled())[..., :3]
    elif proxy.dtype.kind not in "uif":
        raise InputError(f"Expected voxels that are real numbers. Received: {proxy.dtype}")
    else:
        values = proxy.get_unscaled() if (proxy.slope, proxy.inter) == (1, 0) else np.asarray(proxy, np.float32)
    return np.asarray(values.reshape((*(*proxy.shape, 1, 1)[:3], -1), order="F"))


def write_nifti(path: Path, values: Array, like: Volume) -> None:
    """Save `(i, j, k[, bands])` values on the grid of a volume, compressed.

    Of its header only the geometry is copied, since descriptions and extensions can name the patient.
    """
    nibabel = import_extra("nibabel", "nifti")
    if like.header is None:
        image = nibabel.Nifti1Image(values, like.affine)
        image.set_sform(like.affine, "scanner")
        image.header.set_xyzt_units("mm")
    else:
        kind = nibabel.Nifti2Image if isinstance(like.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        shape = like.header.get_data_shape()
        image = kind(values.reshape(shape) if values.ndim == 3 and len(shape) < 3 else values, None)
        for key in (*_GEOMETRY, *_QUATERNION):
            image.header[key] = like.header[key]
    # With no name or time in it, the same mask gives the same file.
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) as file:
        image.to_stream(file)

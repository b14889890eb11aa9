"""Hiding nodata from a model, which would take its border for an edge in the scene."""

import numpy as np
from scipy import ndimage

from keras_condnets.inference.resampling import has_nodata
from keras_condnets.tasks.task import Array

DEPTH = 64
"""How many pixels into the nodata the image is continued. Beyond that it is grey."""
REACH = 2 * DEPTH
"""The margin with which a window is filled as the whole image would be."""
GREY = 128


def filled(pixels: Array) -> Array:
    """`pixels`, with the image mirrored into its NaN areas, so that colour and texture carry on across their border."""
    if not has_nodata(pixels):
        return pixels
    missing = np.isnan(pixels[..., 0])
    result = np.where(missing[..., None], np.float32(GREY), pixels)
    if missing.all():
        return result
    nearest = ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)[:, missing]
    holes = np.array(np.nonzero(missing))
    shallow = np.hypot(*(nearest - holes)) <= DEPTH
    holes, nearest = holes[:, shallow], nearest[:, shallow]
    mirrored = np.clip(2 * nearest - holes, 0, np.subtract(missing.shape, 1)[:, None])
    result[*holes] = pixels[*np.where(missing[*mirrored], nearest, mirrored)]
    return result

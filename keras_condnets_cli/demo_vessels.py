"""The demo's fundus photograph, which scikit-image ships (Mikael Häggström, CC0)."""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import keras_condnets as kc

SHOWN = 700


def segment(path: Path) -> float:
    """Save the photograph beside its vessels, and return the share of the image that they cover."""
    photograph = skimage.data.retina()
    mask = np.asarray(kc.predict("vessels_nsl", photograph).mask)
    vessels = np.repeat(255 * mask[..., None], 3, axis=-1).astype("uint8")
    Image.fromarray(np.hstack([photograph, vessels])).resize((2 * SHOWN, SHOWN), Image.Resampling.LANCZOS).save(path)
    return float(mask.mean())

"""The pretrained networks that models are built on. A new one is a file with a `Backbone`, and an entry here."""

from keras_condnets.errors import unknown
from keras_condnets.models.backbones import convnext, dinov2, residual
from keras_condnets.models.backbones.backbone import Backbone

BACKBONES = {
    "resnet18": residual.RESNET18,
    "resnet50": residual.RESNET50,
    "convnext_tiny": convnext.TINY,
    "dinov2_small": dinov2.SMALL,
    "dinov2_base": dinov2.BASE,
}


def list_backbones() -> list[str]:
    """The names that a factory takes as its backbone."""
    return list(BACKBONES)


def backbone_named(name: str) -> Backbone:
    if name not in list_backbones():
        raise unknown("backbone", name, BACKBONES)
    return BACKBONES[name]

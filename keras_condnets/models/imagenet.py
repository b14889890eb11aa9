"""ImageNet weights for the ResNets, read from timm's safetensors files on Hugging Face."""

import json
import re
from collections import Counter
from pathlib import Path

import keras

from keras_condnets.errors import InputError, import_extra
from keras_condnets.models.adapt import adapt
from keras_condnets.models.description import redescribe

RESNET_LAYER = re.compile(r"(conv|bn)1|layer\d_.*")
TORCH_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def with_weights(model: keras.Model, weights: str, depth: int, channels: int, keep_head: bool) -> keras.Model:
    """Fill in every ResNet layer of a three-channel `model`, then fit it to `channels`. A missing weight fails.

    `"imagenet"` is torchvision's weights. timm's own score higher on ImageNet, and transfer less well.
    """
    family = f"timm/resnet{depth}."
    repository = f"{family}tv_in1k" if weights == "imagenet" else weights
    if not repository.startswith(family):
        raise InputError(f"Expected `weights` as 'imagenet' or a name such as '{family}a1_in1k'. Received: {weights}")
    file = _download(repository, "model.safetensors")
    tensors = import_extra("safetensors.numpy", "hub").load_file(file)
    sources = {layer: layer.name.replace("_", ".") for layer in model.layers if RESNET_LAYER.fullmatch(layer.name)}
    for layer, source in (sources | ({model.get_layer("head"): "fc"} if keep_head else {})).items():
        for variable in layer.weights:
            value = tensors[f"{source}.{TORCH_NAMES[variable.name]}"]
            variable.assign(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)
    if keep_head:
        redescribe(model, class_names=_class_names())
    return model if channels == 3 else adapt(model, channels=channels)


def resnet_variables(model: keras.Model) -> list[keras.Variable]:
    """Those of the layers that `with_weights` fills in, with the modulation of any that have become conditional."""
    return [variable for layer in model.layers if RESNET_LAYER.fullmatch(layer.name) for variable in layer.weights]


def _class_names() -> list[str]:
    """timm's files have none, and Microsoft's ResNet has the same classes in the same order."""
    labels = json.loads(_download("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
    names = [labels[str(i)] for i in range(len(labels))]
    counts = Counter(names)  # One crane is a bird, and the other is a machine.
    return [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]


def _download(repository: str, name: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except OSError as error:
        raise InputError(f"Cannot download {name} of {repository} from Hugging Face: {error}") from error

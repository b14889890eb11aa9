"""The same jobs in PyTorch, torchvision and MONAI, for pytorch.py. It runs this file in their own interpreter.

Each line of input names a function below and its arguments. The job runs once, and a line of output says so.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import rasterio
import torch
import torchvision
from torch import nn

Job = Callable[[], object]
NETWORKS = {
    "resnet18": lambda side: torchvision.models.resnet18(num_classes=10),
    "dinov2_small": lambda side: torchvision.models.VisionTransformer(side, 14, 12, 6, 384, 1536, num_classes=10),
}


def classifier(name: str, batch: int, side: int, training: bool, tuned: bool, bfloat16: bool) -> Job:
    """`tuned` puts the channels last, and fuses the optimizer's step."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = NETWORKS[name](side).to(memory_format=layout).train(training)
    images, labels = torch.randn(batch, 3, side, side).to(memory_format=layout), torch.arange(batch) % 10
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=tuned or None)

    def run() -> None:
        with torch.autocast("cpu", enabled=bfloat16), torch.inference_mode(not training):
            loss = nn.functional.cross_entropy(model(images), labels)
        if training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def convolutions(inputs: int, width: int) -> nn.Module:
    def one(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]

    return nn.Sequential(*one(inputs), *one(width))


class Level(nn.Module):
    """A level of `kc.models.unet`, with those below it."""

    def __init__(self, inputs: int, width: int, *below: int) -> None:
        super().__init__()
        self.encoder, self.lower = convolutions(inputs, width), None
        if below:
            self.lower = nn.Sequential(nn.MaxPool2d(2), Level(width, *below), nn.ConvTranspose2d(below[0], width, 2, 2))
            self.decoder = convolutions(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.encoder(x)
        return self.decoder(torch.cat([self.lower(x), x], 1)) if self.lower else x


def raster(path: str, widths: list[int], window: int) -> Job:
    """From a GeoTIFF to its mask on disk, at MONAI's default overlap."""
    torch.jit.interface = lambda cls: cls  # MONAI needs it to import, for a network of its own. PyTorch has dropped it.
    from monai.inferers import sliding_window_inference

    model = nn.Sequential(Level(3, *widths), nn.Conv2d(widths[0], 2, 1)).eval()

    def run() -> None:
        with rasterio.open(path) as source, torch.inference_mode():
            image, profile = torch.from_numpy(source.read())[None] / 64 - 2, source.profile | {"count": 1}
            mask = sliding_window_inference(image, window, 4, model).argmax(1).byte()
        with rasterio.open(Path(path).with_name("peer.tif"), "w", **profile) as target:
            target.write(mask.numpy())

    return run


if __name__ == "__main__":

    @functools.lru_cache(maxsize=2)
    def prepared(request: str) -> Job:
        job, *arguments = json.loads(request)
        return {"classifier": classifier, "raster": raster}[job](*arguments)

    print(torch.__version__, flush=True)
    for line in sys.stdin:
        prepared(line)()
        print("done", flush=True)

"""`keras-condnets adapt`."""

import shlex
from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, say


def adapt(
    model: flags.Model,
    inputs: flags.Inputs,
    out: flags.Out,
    pixel_size: flags.PixelSize = None,
    bands: flags.Bands = None,
    value_range: flags.ValueRange = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, as many as two cores take in a few minutes.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Decides the sample and its augmentation.")] = 0,
    overwrite: flags.Overwrite = False,
) -> None:
    """Adapt a model to unlabelled images from a new source. Run the same command again to resume."""
    chosen_bands, chosen_range = (
        flags.numbers(bands, int, "--bands"),
        flags.numbers(value_range, float, "--value-range"),
    )
    with library(trains=True):
        import keras_condnets as kc

        run = kc.adapt_to(
            model,
            inputs,
            out,
            pixel_size=pixel_size,
            bands=chosen_bands,
            value_range=chosen_range,
            steps=steps,
            seed=seed,
            overwrite=overwrite,
        )
    say(run.card["adaptation"]["verdict"])
    reading = {"--pixel-size": pixel_size, "--bands": bands, "--value-range": value_range}
    command = ["predict", str(out), "IMAGES", "--out", "results", *(f"{k}={v}" for k, v in reading.items() if v)]
    say(f"The run is in {out}. Next: keras-condnets {shlex.join(command)}")

"""`keras-condnets predict`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_condnets_cli import options
from keras_condnets_cli.terminal import library, say


def predict(
    model: options.Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Image files or folders.")],
    out: options.Out,
    overwrite: options.Overwrite = False,
) -> None:
    """Run a model on images."""
    with library():
        import keras_condnets as kc

        results = kc.predict(model, inputs, out, overwrite)
    say(f"Wrote {len(results)} predictions to {out / 'predictions.csv'}")

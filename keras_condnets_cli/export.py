"""`keras-condnets export`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_condnets_cli import options
from keras_condnets_cli.terminal import library, say


def export(model: options.Model, folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the next numbered version of a model for TF Serving."""
    with library():
        import keras_condnets as kc

        say(f"Exported to {kc.serving.export(model, folder)}")

"""`keras-condnets export`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, say


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A zoo name, run folder, .keras file or URL. The word zoo stands for every zoo model."
        ),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The model's folder, which holds its versions.")],
    format: Annotated[str, typer.Option("--format", metavar="NAME", help="savedmodel, onnx or litert.")] = "savedmodel",
    max_pixels: Annotated[
        int | None, typer.Option("--max-pixels", metavar="N", min=1, help="The server refuses a larger image.")
    ] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write the next numbered version of a model, for TF Serving, ONNX Runtime or LiteRT."""
    is_served = format.lower() == "savedmodel"
    if model == "zoo" and not is_served:
        raise typer.BadParameter("the whole zoo exports only as savedmodel; name one model", param_hint="--format")
    with library():
        import keras_condnets as kc

        if model == "zoo":
            path = kc.serving.export_zoo(folder, max_pixels=max_pixels, overwrite=overwrite)
        else:
            path = kc.serving.export(model, folder, format=format, max_pixels=max_pixels)
        say(f"Exported to {path}, and checked against Keras.")
        if is_served:
            say(kc.serving.instructions(path))

"""`keras-condnets predict`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, say

if TYPE_CHECKING:
    from keras_condnets.inference import Prediction


def predict(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A zoo name, a run folder, a .keras file or a served model's URL.")
    ],
    inputs: flags.Inputs,
    out: flags.Out,
    tile: Annotated[
        int | None, typer.Option(metavar="N", min=16, help="The side of the part of each tile that is kept.")
    ] = None,
    pixel_size: flags.PixelSize = None,
    bands: flags.Bands = None,
    value_range: flags.ValueRange = None,
    modality: Annotated[
        str | None, typer.Option(metavar="ct|mri", help="What volumes hold. By default the model or their values tell.")
    ] = None,
    flips: Annotated[bool, typer.Option("--flips", help="Average over four mirror images.")] = False,
    patches: Annotated[
        bool | None,
        typer.Option("--patches/--whole", help="Whether a classifier maps an image or labels it. By default, by size."),
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Write probability maps too.")] = False,
    overlay: Annotated[
        bool, typer.Option("--overlay", help="Write a picture of each prediction on its image.")
    ] = False,
    geojson: Annotated[bool, typer.Option("--geojson", help="Write outlines or points as GeoJSON too.")] = False,
    geopackage: Annotated[
        bool, typer.Option("--geopackage", help="Write them as a GeoPackage, in the raster's own CRS.")
    ] = False,
    simplify: Annotated[
        float | None, typer.Option(metavar="PIXELS", help="How far an outline may stray, for fewer vertices.")
    ] = None,
    min_area: Annotated[float | None, typer.Option(metavar="PIXELS", help="Drop objects with fewer pixels.")] = None,
    square: Annotated[bool, typer.Option("--square", help="Give outlines right angles, as for buildings.")] = False,
    diameter: Annotated[
        str | None, typer.Option(metavar="PIXELS", help="The size of the objects, or auto to estimate it.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a server's reply.")] = 60,
    overwrite: flags.Overwrite = False,
) -> None:
    """Run a model on images of any size. Run the same command again to carry on."""
    chosen_bands, chosen_range = (
        flags.numbers(bands, int, "--bands"),
        flags.numbers(value_range, float, "--value-range"),
    )
    with library():
        import keras_condnets as kc

        served = "://" in model and kc.serving.is_server_url(model)
        try:
            results = kc.predict(
                kc.serving.connect(model, timeout=timeout) if served else model,
                inputs,
                out,
                tile=tile,
                pixel_size=pixel_size,
                bands=chosen_bands,
                value_range=chosen_range,
                modality=modality,
                flips=flips,
                patches=patches,
                probabilities=probabilities,
                overlay=overlay,
                geojson=geojson,
                geopackage=geopackage,
                simplify=simplify,
                min_area=min_area,
                square=square,
                diameter=diameter,
                distributed=not served,
                overwrite=overwrite,
                verbose=True,
            )
        except kc.inference.FailedImagesError as error:
            _summarize(error.results, out)
            raise
    _summarize(results, out)


def _summarize(results: Sequence[Prediction], out: Path) -> None:
    from keras_condnets.evaluation.report import counted

    results = list(dict.fromkeys(results))
    if labels := sum(result.label is not None for result in results):
        say(f"{counted(labels, 'image')} labelled in {out / 'predictions.csv'}")
    if written := [result for result in results if result.files]:
        first = ", ".join(str(path) for path in written[0].files.values())
        say(f"{counted(len(written), 'image')} done: {first}{', ...' if len(written) > 1 else ''}")
    for kind, count in Counter(result.modality for result in results if result.modality).items():
        scale = "on its absolute scale" if kind == "ct" else "scaled by volume"
        say(f"{counted(count, 'volume')} read as {kind.upper()}, {scale}. --modality overrides that.")
    if counts := [result.count for result in results if result.count is not None]:
        say(f"{counted(sum(counts), 'object')} found.")
    if sizes := [result.diameter for result in results if result.diameter]:
        ends = " to ".join(f"{size:.0f}" for size in sorted({min(sizes), max(sizes)}))
        say(f"Objects were taken to be {ends} px across.")
    if kept := sum(result.kept for result in results):
        say(f"An earlier run had already done {counted(kept, 'image')}, with the same model, options and pixels.")
    if scored := [result for result in results if result.novelty is not None]:
        _summarize_novelty(scored, out)


def _summarize_novelty(results: Sequence[Prediction], out: Path) -> None:
    from keras_condnets.evaluation.report import counted
    from keras_condnets.inference.novelty import UNFAMILIAR

    tiled = {result: tiles[:, 4] > UNFAMILIAR for result in results if (tiles := result.novelty_tiles) is not None}
    if tables := [result.files["novelty"] for result, flags in tiled.items() if flags.any()]:
        flagged, total = sum(flags.sum() for flags in tiled.values()), sum(map(len, tiled.values()))
        say(f"Unfamiliar: {flagged:,} of {counted(total, 'tile')}, in {tables[0]}{', ...' if len(tables) > 1 else ''}")
    unfamiliar, beyond = (sum((result.novelty or 0) > end for result in results) for end in (UNFAMILIAR, 1))
    message = f"Unfamiliar: {unfamiliar:,} of {counted(len(results), 'image')}, in {out / 'novelty.csv'}."
    if unfamiliar:
        message += (
            " Do not trust the predictions for unfamiliar images: they seem to be of another kind than the model was "
            f"trained on. Look at {max(results, key=lambda result: result.novelty or 0).path}, and check the model, "
            "--pixel-size and --bands. For the right kind from a new camera, run `keras-condnets adapt`. For another "
            "kind, label some and run `keras-condnets train`."
        )
    elif 2 * beyond > len(results):
        message += " Most lie beyond the training data, as from a new camera. `keras-condnets adapt` may help."
    say(message)

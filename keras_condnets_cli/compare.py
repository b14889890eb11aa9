"""`keras-condnets compare`."""

from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, print_table, say


def compare(
    source: Annotated[
        str, typer.Argument(metavar="STUDY|DATA", help="A .toml study or recipe, or data as for `train`.")
    ],
    out: flags.Out,
    seeds: Annotated[
        int | None, typer.Option("--seeds", metavar="N", min=1, help="For each arm and domain. The default is 3.")
    ] = None,
    start: flags.From = None,
    epochs: flags.Epochs = None,
    metadata: flags.Metadata = None,
    hold_out: flags.HoldOut = None,
    columns: flags.Columns = None,
    task: flags.Task = None,
    pixel_size: flags.PixelSize = None,
    drop_leaks: flags.DropLeaks = False,
    changes: flags.Changes = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Find out which method helps on unseen domains. Run the same command again to resume."""
    wanted = flags.recipe_changes(start, epochs, metadata, hold_out, columns, drop_leaks, changes, task, pixel_size)
    with library(trains=True):
        import keras_condnets as kc

        result = kc.tuning.compare(source, out, seeds=seeds, changes=wanted, overwrite=overwrite)
    header, *rows = result.score_table()
    print_table(header, rows)
    if result.differences:
        header, *rows = result.difference_table()
        print_table(header, rows, text_columns=3)
    for line in (
        *result.notes,
        f"Curves and predictions are in {out / 'study.html'}.",
        result.verdict,
        result.recommendation,
    ):
        say(line)

"""`keras-condnets compare`."""

from typing import Annotated

import typer

from keras_condnets_cli import options
from keras_condnets_cli.terminal import library, print_table, say


def compare(
    source: Annotated[
        str, typer.Argument(metavar="STUDY|DATA", help="A .toml study or recipe, or data as for `train`.")
    ],
    out: options.Out,
    seeds: Annotated[
        int | None, typer.Option("--seeds", metavar="N", min=1, help="For each arm and domain. The default is 3.")
    ] = None,
    start: options.From = None,
    epochs: options.Epochs = None,
    metadata: options.Metadata = None,
    hold_out: options.HoldOut = None,
    columns: options.Columns = None,
    drop_leaks: options.DropLeaks = False,
    changes: options.Changes = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Find out which method helps on unseen domains. Run the same command again to resume."""
    wanted = options.recipe_changes(start, epochs, metadata, hold_out, columns, drop_leaks, changes)
    with library():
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

"""`keras-condnets tune`."""

from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, percent, print_table, say


def tune(
    source: Annotated[
        str, typer.Argument(metavar="SEARCH|DATA", help="A .toml search or recipe, or data as for `train`.")
    ],
    out: flags.Out,
    trials: Annotated[
        int | None, typer.Option("--trials", metavar="N", min=1, help="How many in all. The default is 20.")
    ] = None,
    algorithm: Annotated[
        str | None, typer.Option("--algorithm", metavar="NAME", help="random (the default), hyperband or bayesian.")
    ] = None,
    select: Annotated[
        str | None,
        typer.Option(
            "--select", metavar="RULE", help="What scores a trial: validation, worst_domain, held_out or restyled."
        ),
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
    chief: Annotated[
        str | None,
        typer.Option(
            "--chief", metavar="[HOST:]PORT", help="Hand out trials here, on loopback by default. No authentication."
        ),
    ] = None,
    worker: Annotated[
        str | None, typer.Option("--worker", metavar="[HOST:]PORT", help="Train the trials of the chief there.")
    ] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Search for the best neighborhood size, conditioning and alpha. Run the same command again to resume."""
    wanted = flags.recipe_changes(start, epochs, metadata, hold_out, columns, drop_leaks, changes, task, pixel_size)
    wanted |= {key: value for key, value in (("search.algorithm", algorithm), ("search.select", select)) if value}
    with library(trains=True):
        import keras_condnets as kc

        board = kc.tuning.tune(
            source, out, trials=trials, changes=wanted, overwrite=overwrite, chief=chief, worker=worker
        )
    if board.is_final:
        print_table(["trial", "score"], [(str(trial), percent(trial.score)) for trial in board.trials])
        for trial in board.trials:
            if trial.error:
                say(f"Failed: {trial}: {trial.error}")
        say(f"Selection rule: {board.rule}.\n{board.summary}")
        say(f"Next: {board.command}")
    else:
        say(f"No trial is left for this worker. The chief writes the results into {out}.")

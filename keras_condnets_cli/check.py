"""`keras-condnets check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, percent, print_table, say

_MOST_ROWS = 30


def check(
    source: Annotated[str, typer.Argument(metavar="DATA", help="Anything that `train` takes, a recipe included.")],
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Where to write a sheet of labelled examples.")
    ] = None,
    task: flags.Task = None,
    pixel_size: flags.PixelSize = None,
    start: flags.From = None,
    metadata: flags.Metadata = None,
    hold_out: flags.HoldOut = None,
    columns: flags.Columns = None,
    drop_leaks: flags.DropLeaks = False,
    changes: flags.Changes = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Show what `train` would see, without training."""
    wanted = flags.recipe_changes(start, None, metadata, hold_out, columns, drop_leaks, changes, task, pixel_size)
    with library():
        from keras_condnets.training import checking

        found = checking.check(source, out, changes=wanted, overwrite=overwrite)
    if found.examples:
        groups = f"in {found.groups:,} groups" if found.groups else "with no groups, such as patients"
        say(f"Data: {found.name}, {found.examples:,} examples {groups}")
        for title in ("task", "images", "scale", "brightness"):
            say(f"{title.capitalize()}: {getattr(found, title)}")
        if found.counted:
            total = sum(count or 0 for count in found.classes.values()) or 1
            rows = [(name, f"{count:,}", percent((count or 0) / total)) for name, count in found.classes.items()]
            _table(["class", found.counted, "%"], rows)
        else:
            say(f"Outputs: {', '.join(found.classes)}")
        rows_by_domain = [(name, *(f"{n:,}" for n in counts.values())) for name, counts in found.domains.items()]
        _table(["domain", *next(iter(found.domains.values()))], rows_by_domain)
    if found.splits:
        say(f"Splits: {found.splits}")
    if found.choices:
        say(f"Training: {' '.join(found.choices)}")
    for warning in found.warnings:
        say(f"\nWarning: {warning}")
    if found.examples:
        say(f"\nThe sheet is {out / checking.SHEET}." if out else "\nTo see the labels on their images, add --out DIR.")
    for problem in found.problems:
        typer.echo(f"Error: {problem}", err=True)
    if found.problems:
        raise typer.Exit(1)
    say("No problems found.")


def _table(header: list[str], rows: Sequence[tuple[str, ...]]) -> None:
    print_table(header, [*rows[:_MOST_ROWS], *[(f"and {len(rows) - _MOST_ROWS:,} more",)] * (len(rows) > _MOST_ROWS)])

"""`keras-condnets train`."""

import shlex
from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, print_table, say


def train(
    source: Annotated[
        str, typer.Argument(metavar="RECIPE|DATA", help="A .toml recipe, or a manifest, folder, .npz or TFDS name.")
    ],
    out: flags.Out,
    start: flags.From = None,
    epochs: flags.Epochs = None,
    metadata: flags.Metadata = None,
    hold_out: flags.HoldOut = None,
    columns: flags.Columns = None,
    task: flags.Task = None,
    pixel_size: flags.PixelSize = None,
    drop_leaks: flags.DropLeaks = False,
    changes: flags.Changes = None,
    positive: Annotated[str | None, typer.Option(metavar="CLASS", help="Of two classes, the one to detect.")] = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Choose the threshold that finds this share of it, as in 0.95."),
    ] = None,
    mirrored: Annotated[bool, typer.Option("--mirrored", help="Use every GPU of this machine.")] = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Train a model. Run the same command again to resume."""
    wanted = flags.recipe_changes(start, epochs, metadata, hold_out, columns, drop_leaks, changes, task, pixel_size)
    named = {"data.positive": positive, "training.sensitivity": sensitivity}
    wanted |= {key: value for key, value in named.items() if value is not None}
    with library(trains=True):
        import keras_condnets as kc
        from keras_condnets.evaluation.report import percent

        card = kc.train(source, out, changes=wanted, overwrite=overwrite, mirrored=mirrored).card
    parts = {"validation": card["validation_by_domain"], "test": card["scores"]}
    rows = [
        (part, name, *map(percent, scores.values(), scores, strict=True))
        for part in parts
        for name, scores in parts[part].items()
    ]
    print_table(["", "domain", *(name.replace("_", " ") for name in card["validation"])], rows, text_columns=2)
    say(card["run"]["selection_rule"])
    if len(names := card["description"]["class_names"]) <= 2 and kc.tasks.TASKS[card["task"]].target != "values":
        say(f"The threshold for {names[-1]!r} is {card['description']['threshold']:.3g}.")
    if "split" in card["data"]:
        for domain, count in card["data"]["split"]["test_left_out"].items():
            say(f"Left out {count:,} test image(s) of {domain}, which the starting weights had seen.")
        if card["data"]["split"]["validation_trained_on"]:
            say("Warning: the starting weights were trained on the validation images, so those scores are too high.")
    say(f"The run is in {out}. Next: keras-condnets predict {shlex.quote(str(out))} IMAGES --out results")

"""`keras-condnets publish`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, say


def _text(help: str) -> Any:
    return typer.Option(metavar="TEXT", help=help)


def publish(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The entry to write.")],
    name: Annotated[str | None, _text("[default: the name of DIR]")] = None,
    summary: Annotated[str | None, _text("What the model does, in a sentence.")] = None,
    intended_use: Annotated[str | None, _text("What it is for.")] = None,
    limits: Annotated[str | None, _text("Where it should not be trusted.")] = None,
    credit: Annotated[str | None, _text("Who made the training data.")] = None,
    terms: Annotated[str | None, _text("The terms of the weights and of the training data.")] = None,
    notes: Annotated[str | None, _text("What a reader of the scores should know.")] = None,
    twin: Annotated[
        str | None, typer.Option(metavar="RUN", help="A run without the method, whose scores go on the card.")
    ] = None,
    digests: Annotated[
        bool, typer.Option(help="Include digests of the images that the model has seen, which evaluate leaves out.")
    ] = True,
    backbone: Annotated[
        bool, typer.Option(help="Include a frozen or low-rank backbone. Without it, loading the entry fetches that.")
    ] = True,
    overwrite: flags.Overwrite = False,
) -> None:
    """Turn a run into an entry that others can load, with a readable model card. Uploads nothing."""
    texts = {"summary": summary, "intended_use": intended_use, "limits": limits, "credit": credit, "terms": terms}
    about: dict[str, Any] = {key: text for key, text in (texts | {"notes": notes}).items() if text}
    with library():
        import keras_condnets as kc

        entry = kc.serving.publish(
            run, folder, name=name, twin=twin, digests=digests, backbone=backbone, overwrite=overwrite, **about
        )
        card = kc.zoo.card(entry)
    say(f"Wrote {folder}. Read its README.md before you share it: it names your classes and domains.")
    if "digests_sha256" in card["data"]:
        say(
            "It includes digests of the images that the model has seen, so that evaluate can leave those out. Whoever "
            "has an image can test whether it was used. --no-digests leaves the digests out."
        )
    else:
        say("It has no image digests, so evaluate cannot leave out the images that the model has seen.")
    if missing := [f"--{key.replace('_', '-')}" for key in texts if not card["about"].get(key)]:
        say(f"The card still lacks {', '.join(missing)}.")
    say("Put the folder on any https host, or on Hugging Face:")
    say(f"  hf upload OWNER/NAME {shlex.quote(str(folder))} .")
    say(f"Others load it by its URL or as hf://OWNER/NAME. Adding #sha256={card['sha256']['model.keras']} pins it.")

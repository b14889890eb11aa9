"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A zoo name, a run folder or a .keras file.")]
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Image files, folders or glob patterns.")]
PixelSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="As in 0.3 (metres), 30cm, 0.5um or 40x. Overrides the files'.")
]
Bands = Annotated[str | None, typer.Option(metavar="4,3,2", help="The bands to use, counted from 1.")]
ValueRange = Annotated[
    str | None, typer.Option(metavar="BLACK,WHITE", help="The values that stand for black and white.")
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]
From = Annotated[
    str | None, typer.Option("--from", metavar="MODEL", help="A trained model, or an architecture such as unet.")
]
Epochs = Annotated[int | None, typer.Option("--epochs", min=1, help="Passes over the training data.")]
Metadata = Annotated[
    list[str] | None, typer.Option("--metadata", metavar="COLUMN", help="A column to condition on. May be repeated.")
]
HoldOut = Annotated[
    list[str] | None, typer.Option("--hold-out", metavar="DOMAIN", help="A domain to test on only. May be repeated.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="Which manifest column has a role, as in image=path."),
]
Task = Annotated[
    str | None,
    typer.Option("--task", metavar="NAME", help="Where the data leaves it open: instances, regression or multilabel."),
]
DropLeaks = Annotated[
    bool, typer.Option("--drop-leaks", help="Leave out training rows whose group is also in another split.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set any key of the recipe, as in model.neighborhood=5."),
]


def numbers(text: str | None, kind: Callable[[str], float], option: str) -> Any:
    try:
        return None if text is None else tuple(map(kind, text.replace(",", " ").split()))
    except ValueError:
        raise typer.BadParameter(f"expected numbers between commas, received {text!r}", param_hint=option) from None


def pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    """`KEY=VALUE` arguments as a dict."""
    for text in texts or []:
        if "=" not in text or not text.partition("=")[0].strip():
            raise typer.BadParameter(f"expected KEY=VALUE, received {text!r}", param_hint=option)
    return {key.strip(): value.strip() for key, value in (text.split("=", 1) for text in texts or [])}


def settings(texts: list[str] | None) -> dict[str, Any]:
    """`--set` arguments as a dict. A value is read as TOML and, failing that, is plain text."""
    import tomllib

    def value(text: str) -> Any:
        try:
            (parsed,) = tomllib.loads(f"value = {text}").values()  # More lines would be dropped in silence.
            return parsed
        except RecursionError:
            raise typer.BadParameter("the value is nested too deeply", param_hint="--set") from None
        except ValueError:
            return text

    return {key: value(text) for key, text in pairs(texts, "--set").items()}


def recipe_changes(
    start: str | None,
    epochs: int | None,
    metadata: list[str] | None,
    hold_out: list[str] | None,
    columns: list[str] | None,
    drop_leaks: bool,
    changes: list[str] | None,
    task: str | None = None,
    pixel_size: str | None = None,
) -> dict[str, Any]:
    """What the options of `train`, `compare` and `tune` change in a recipe, by dotted key."""
    named = {"model.from": start, "training.epochs": epochs, "data.metadata": metadata, "data.hold_out": hold_out}
    named |= {"data.drop_leaks": drop_leaks, "data.task": task, "data.pixel_size": pixel_size}
    roles = {f"data.columns.{role}": name for role, name in pairs(columns, "--column").items()}
    return {key: value for key, value in named.items() if value} | roles | settings(changes)

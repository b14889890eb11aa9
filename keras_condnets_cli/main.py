"""The entry point, and `keras-condnets list`."""

import json
from pathlib import Path

import keras_condnets_zoo
import typer

from keras_condnets_cli.adapt import adapt
from keras_condnets_cli.check import check
from keras_condnets_cli.compare import compare
from keras_condnets_cli.demo import demo
from keras_condnets_cli.evaluate import evaluate
from keras_condnets_cli.export import export
from keras_condnets_cli.predict import predict
from keras_condnets_cli.publish import publish
from keras_condnets_cli.terminal import console, percent
from keras_condnets_cli.train import train
from keras_condnets_cli.tune import tune


def list_models() -> None:
    """Show the pretrained models, their scores and the terms of their training data."""
    # It reads the cards itself, so that it need not load TensorFlow.
    for path in sorted(Path(keras_condnets_zoo.__file__).parent.glob("*/card.json")):
        card = json.loads(path.read_bytes())
        megabytes = path.with_name("model.keras").stat().st_size / 1e6
        scores = ", ".join(f"{name} {percent(found[card['metric']])}" for name, found in card["scores"].items())
        console.print(path.parent.name, style="bold", end="")
        limit = ", NON-COMMERCIAL" * ("non-commercial" in card["about"]["terms"].lower())
        size = f"{megabytes:.1f} MB" + (f" and a download of {card['fetches']}" if "fetches" in card else "")
        console.print(f"  {card['task']}, {card['parameters']:,} parameters, {size}{limit}")
        for line in (card["about"]["summary"], f"Test {card['metric']}: {scores}", f"Terms: {card['about']['terms']}"):
            console.print(f"  {line}")
        console.print()


app = typer.Typer(
    help="Image models that keep working on cameras, scanners and cities they never saw.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(demo)
app.command("list")(list_models)
for command in (predict, evaluate, check, train, adapt, compare, tune, export, publish):
    app.command(no_args_is_help=True)(command)


def main() -> None:
    app(prog_name="keras-condnets")

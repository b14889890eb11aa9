"""The commands, and the entry point."""

import typer

from keras_condnets_cli.compare import compare
from keras_condnets_cli.demo import demo
from keras_condnets_cli.evaluate import evaluate
from keras_condnets_cli.export import export
from keras_condnets_cli.listing import list_models
from keras_condnets_cli.predict import predict
from keras_condnets_cli.publish import publish
from keras_condnets_cli.train import train
from keras_condnets_cli.tune import tune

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
for command in (predict, evaluate, train, compare, tune, export, publish):
    app.command(no_args_is_help=True)(command)


def main() -> None:
    app(prog_name="keras-condnets")

"""`keras-condnets list`, which reads the cards itself so that it need not load TensorFlow."""

import json
from pathlib import Path

import keras_condnets_zoo

from keras_condnets_cli.terminal import console, percent


def list_models() -> None:
    """Show the pretrained models, their scores and the terms of their training data."""
    for path in sorted(Path(keras_condnets_zoo.__file__).parent.glob("*/card.json")):
        card = json.loads(path.read_bytes())
        megabytes = path.with_name("model.keras").stat().st_size / 1e6
        scores = ", ".join(f"{name} {percent(found[card['metric']])}" for name, found in card["scores"].items())
        console.print(path.parent.name, style="bold", end="")
        console.print(f"  {card['task']}, {card['parameters']:,} parameters, {megabytes:.1f} MB")
        for line in (card["about"]["summary"], f"Test {card['metric']}: {scores}", f"Terms: {card['about']['terms']}"):
            console.print(f"  {line}")
        console.print()

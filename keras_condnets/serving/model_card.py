"""The model card as a page to read, in the Markdown that GitHub and Hugging Face show."""

import re
from importlib.resources import files

import jinja2

from keras_condnets.layers import Description
from keras_condnets.zoo import Card

README = "README.md"


def render_card(name: str, description: Description, channels: int, card: Card | None) -> str:
    """With no `card`, the page has only what the model says about itself."""
    environment = jinja2.Environment(
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["percent"] = lambda fraction: "n/a" if fraction is None else f"{100 * fraction:.1f}"
    template = environment.from_string(files(__package__).joinpath("model_card.md").read_text(encoding="utf-8"))
    return template.render(name=name, model=description, channels=channels, card=card)


def _as_text(value: object) -> str:
    """One line in which nothing is markup, so that a class named `a|b` or `<img>` is shown as it is."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", line)

"""Self-contained HTML pages, in which the user's text stays text."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from keras_condnets.evaluation.report import counted, percent, points, span, words


def render(package: str, template: str, **context: Any) -> str:
    """Fill in a template that lies in `package`. It can extend `base.html` and import from `parts.html`."""
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, "keras_condnets.evaluation")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({f.__name__: f for f in (counted, data_uri, percent, points, span, words)})
    return environment.get_template(template).render(context)


def data_uri(picture: Image.Image | Figure) -> str:
    """A picture as the `src` of an `img`."""
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(buffer, format="webp", dpi=160, pil_kwargs={"lossless": True})
    else:
        picture.save(buffer, "webp", quality=88)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"

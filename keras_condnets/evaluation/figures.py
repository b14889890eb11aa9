"""What the analysis plots share. They use no `pyplot`, so they need no display and leave no global state."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from keras_condnets.errors import unknown
from keras_condnets.files import PathLike, staged
from keras_condnets.tasks.task import Array


def domain_colors(domains: Array) -> dict[str, ColorType]:
    """A colour for each domain, in the order of their names, so that it is the same in every plot."""
    names, paired = sorted(set(domains.tolist())), matplotlib.colormaps["tab20"]
    if len(names) > paired.N:
        return {name: matplotlib.colormaps["turbo"](i / len(names)) for i, name in enumerate(names)}
    return {name: paired(2 * i % 20 + i // 10) for i, name in enumerate(names)}  # The ten strong ones first.


def plain(text: str) -> str:
    """The user's text as a label. Matplotlib would take a pair of dollar signs for a formula."""
    return text.replace("$", r"\$")


def domain_legend(figure: Figure, colors: dict[str, ColorType]) -> None:
    handles = [Patch(color=color) for color in colors.values()]
    columns = 1 + (len(colors) - 1) // 20
    figure.legend(handles, list(map(plain, colors)), loc="outside right center", frameon=False, ncols=columns)


def saved(figure: Figure, out: PathLike | None) -> Figure:
    """`figure`, once it is written to `out`, in the format that the suffix names."""
    if out is not None:
        path, formats = Path(out).expanduser(), figure.canvas.get_supported_filetypes()
        if (suffix := path.suffix[1:].lower()) not in formats:
            raise unknown("picture format", suffix, formats)
        with staged(path) as draft:
            figure.savefig(draft, dpi=150)
    return figure

"""How a layer's features depend on the domain: the analysis of "Conditional Networks", sections 4.2 and A.3."""

from numbers import Real
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import CenteredNorm, Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.typing import ColorType
from scipy.cluster import hierarchy
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from keras_condnets.errors import InputError, as_path, require_count, require_type, unknown
from keras_condnets.evaluation.analysis.activations import Activations
from keras_condnets.storage import staged
from keras_condnets.types import Array, PathLike

ACTIVE_SHARE = 0.1
"""A feature that is active in fewer of the patches would be the least variable only by being silent."""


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
        path, formats = as_path("out", out), figure.canvas.get_supported_filetypes()
        if (suffix := path.suffix[1:].lower()) not in formats:
            raise unknown("picture format", suffix, formats)
        with staged(path) as draft:
            figure.savefig(draft, dpi=150)
    return figure


class Heatmap(NamedTuple):
    """`matrix` is `values[rows][:, columns]`."""

    matrix: Array
    rows: Array
    columns: Array
    figure: Figure


class Embedding(NamedTuple):
    """`points` is `(patches, 2)`, in the order of the activations."""

    points: Array
    figure: Figure


class Variability(NamedTuple):
    """The numbers of the `least` and `most` variable features, and every feature's `spread` and `active` share."""

    least: Array
    most: Array
    spread: Array
    active: Array
    figure: Figure


class Resemblance(NamedTuple):
    """`shares` has a row for each image and a column for each training domain. `nearest` names each row's largest."""

    nearest: pd.Series
    shares: pd.DataFrame
    figure: Figure


def activation_heatmap(found: Activations, out: PathLike | None = None) -> Heatmap:
    """The patch x feature matrix, with both clustered by Ward's method, and each patch's domain beside it.

    The clustering is not told the domains. If they come out in blocks, the layer's features depend on the domain.
    """
    _require(found, 2)
    rows, columns = _clustered(found.values), _clustered(found.values.T)
    matrix, colors = found.values[rows][:, columns], domain_colors(found.domains)
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    strip, axes = figure.subplots(1, 2, width_ratios=(min(len(colors), 15), 60), sharey=True)
    stripes = to_rgba_array(list(colors.values())) * (found.domains[rows, None] == list(colors))[..., None]
    strip.imshow(stripes, aspect="auto", interpolation="nearest")
    strip.set(xticks=[], yticks=[], xlabel="Domain", ylabel=f"{len(rows):,} patches")
    top, signed = float(np.quantile(np.abs(matrix), 0.995)), matrix.min() < 0
    scale, palette = (CenteredNorm(0, top), "RdBu_r") if signed else (Normalize(0, top), "magma")
    image = axes.imshow(matrix, palette, scale, aspect="auto", interpolation="nearest")
    axes.set(xticks=[], xlabel=f"{len(columns):,} features", title=f"Activations of {plain(found.layer)}")
    figure.colorbar(image, ax=axes, shrink=0.6, extend="both" if signed else "max")
    domain_legend(figure, colors)
    return Heatmap(matrix, rows, columns, saved(figure, out))


def tsne(found: Activations, out: PathLike | None = None, *, perplexity: float = 30, seed: int = 0) -> Embedding:
    """The patches in two dimensions, coloured by domain. Which points are neighbours means more than any distance."""
    _require(found, 4)
    require_count("seed", seed, 2**32 - 1, least=0)
    require_type("perplexity", perplexity, Real, "a number")
    if not perplexity > 0:
        raise InputError(f"Expected a positive `perplexity`. Received: {perplexity}")
    if not np.ptp(found.values, axis=0).any():
        raise InputError(f"Layer {found.layer!r} gives the same for every patch, so there is nothing to lay out.")
    count, features = found.values.shape
    start, method = "pca" if features > 1 else "random", "exact" if count < 200 else "barnes_hut"
    embedding = TSNE(perplexity=min(perplexity, (count - 1) / 3), init=start, method=method, random_state=seed)
    points = embedding.fit_transform(found.values)
    colors, shuffled = domain_colors(found.domains), np.random.default_rng(seed).permutation(count)
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes = figure.subplots()
    # In a random order, so that no domain is painted over the others.
    painted = [colors[domain] for domain in found.domains[shuffled]]
    axes.scatter(
        points[shuffled, 0], points[shuffled, 1], s=np.clip(12_000 / count, 6, 36), color=painted, linewidths=0
    )
    axes.set_title(f"t-SNE of {plain(found.layer)}")
    axes.set_axis_off()
    domain_legend(figure, colors)
    return Embedding(points, saved(figure, out))


def feature_variability(found: Activations, out: PathLike | None = None, *, count: int = 4) -> Variability:
    """Box plots by domain of the `count` least and most variable features.

    Variability is the interquartile range over all patches, among the features that are active in a tenth of them.
    """
    _require(found, 1)
    require_count("count", count, 100)
    active = np.mean(np.abs(found.values) > 1e-6 * np.abs(found.values).max(), axis=0)
    spread = np.subtract(*np.quantile(found.values, [0.75, 0.25], axis=0))
    order = np.argsort(spread, kind="stable")
    order = order[active[order] >= ACTIVE_SHARE]
    if (count := min(count, len(order) // 2)) < 1:
        raise InputError(f"Expected two or more active features. Layer {found.layer!r} has {len(order)}.")
    least, most, colors = order[:count], order[::-1][:count], domain_colors(found.domains)

    figure = Figure(figsize=(2 + count * np.clip(0.2 * len(colors), 1.8, 4), 5.5), layout="constrained")
    grid = figure.subplots(2, count, sharey="row", squeeze=False)
    for row, features, title in zip(grid, (least, most), ("Least variable", "Most variable"), strict=True):
        row[0].set_ylabel(title)
        for axes, feature in zip(row, features, strict=True):
            samples = [found.values[found.domains == domain, feature] for domain in colors]
            style = {"medianprops": {"color": "black"}, "flierprops": {"marker": ".", "markersize": 2}}
            boxes = axes.boxplot(samples, patch_artist=True, widths=0.7, showcaps=False, **style)["boxes"]
            for box, color in zip(boxes, colors.values(), strict=True):
                box.set(color=color)
            axes.set_xticks([])
            axes.set_title(f"Feature {feature}", fontsize="medium")
            axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Features of {plain(found.layer)} by domain")
    domain_legend(figure, colors)
    return Variability(least, most, spread, active, saved(figure, out))


def resemblance(
    found: Activations, training: Activations, out: PathLike | None = None, *, neighbors: int = 10
) -> Resemblance:
    """Which training domain each image most resembles, drawn as the mean for each domain of `found`.

    Each patch votes for the domains of its nearest training patches, in features scaled to unit variance. A vote is
    divided by its domain's size, so that a large domain does not win by numbers. The shares always add up to one, also
    for an image that is like nothing in training.
    """
    _require(found, 1)
    _require(training, 2, "training")
    require_count("neighbors", neighbors, 10**6)
    if (found.layer, found.values.shape[1]) != (training.layer, training.values.shape[1]):
        raise InputError(
            f"Expected activations of one layer of one model. Received: {found.layer!r}, {training.layer!r}"
        )
    domains, codes, sizes = np.unique(training.domains, return_inverse=True, return_counts=True)
    if len(domains) < 2:
        raise InputError(f"Expected two or more training domains to choose among. Received: {domains.tolist()}")
    scaler = StandardScaler().fit(training.values)
    index = NearestNeighbors(n_neighbors=min(neighbors, len(codes) // len(domains))).fit(
        scaler.transform(training.values)
    )
    near = index.kneighbors(scaler.transform(found.values), return_distance=False)
    votes = np.stack([np.bincount(row, minlength=len(domains)) for row in codes[near]]) / sizes
    patches = pd.DataFrame(votes / votes.sum(axis=1, keepdims=True), columns=domains)
    images = patches.groupby([found.domains, found.names], sort=False).mean()
    means, shares = images.groupby(level=0).mean(), images.droplevel(0)

    figure = Figure(figsize=(3 + 0.6 * len(domains), 2 + 0.35 * len(means)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(means, "Blues", vmin=0, vmax=1, aspect="auto")
    for (y, x), share in np.ndenumerate(means):
        axes.text(x, y, f"{share:.0%}", ha="center", va="center", color="white" if share > 0.55 else "black")
    axes.set_xticks(range(len(domains)), map(plain, domains), rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(means)), map(plain, means.index))
    axes.set(xlabel="Training domain", title=f"Resemblance in {plain(found.layer)}")
    axes.spines[:].set_visible(False)
    return Resemblance(shares.idxmax(axis=1), shares, saved(figure, out))


def _clustered(vectors: Array) -> Array:
    return np.asarray(hierarchy.leaves_list(hierarchy.ward(vectors))) if len(vectors) > 1 else np.arange(1)


def _require(found: Activations, patches: int, name: str = "found") -> None:
    require_type(name, found, Activations, "the result of `activations`")
    if len(found.values) < patches:
        raise InputError(f"This plot takes at least {patches} patches. Received: {len(found.values)}")

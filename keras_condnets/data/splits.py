"""Dividing a dataset into training, validation and test, with nothing that belongs together on both sides."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_condnets.data.columns import text_key
from keras_condnets.data.dataset import Dataset
from keras_condnets.data.leakage import Tiles, connect, group_codes, outranked, report_divided_groups, same_code
from keras_condnets.data.listing import WINDOW, Problems
from keras_condnets.errors import InputError, require_type, unknown
from keras_condnets.tasks import TASKS
from keras_condnets.types import Array

_TRAIN, _VALIDATION, _TEST = range(3)
_KEPT_WHOLE = {"group": "groups", "source_image": "crops of one image"}


class Splits(NamedTuple):
    """The three parts of a dataset, and a description of how they were made. That is for people: no code parses it."""

    train: Dataset
    validation: Dataset
    test: Dataset
    rule: str


def split(dataset: Dataset, *, hold_out: Iterable[str] = (), validation: float = 0.15, seed: int = 0) -> Splits:
    """Divide `dataset`, honouring its `split` column.

    Held-out domains and rows marked test are the test set. If no row is marked validation, the share `validation` of
    the rest is drawn, evenly over classes and domains as far as groups, crops of one image, duplicate images and
    touching map tiles allow: those never lie on both sides. Where the user's own division separates copies of an image,
    the copy on the training side is left out. Where it separates a group, that is an error unless `drop_leaks` is set.

    >>> train, validation, test, rule = split(load("patches.csv"), hold_out=["site-D"])
    """
    require_type("dataset", dataset, Dataset, "a `Dataset`, such as `load` gives")
    if not (isinstance(validation, int | float) and 0 <= validation < 1):
        raise InputError(f"Expected validation as a share from 0 up to 1, such as 0.15. Received: {validation}")
    table = dataset.table
    held = _domains_named(dataset, [hold_out] if isinstance(hold_out, str) else hold_out)
    is_held = table["domain"].isin(held).to_numpy()
    marked_test = (table["split"] == "test").to_numpy()
    sides = np.select([is_held | marked_test, table["split"] == "validation"], [_TEST, _VALIDATION], _TRAIN)
    if not dataset.options.drop_leaks:
        problems = Problems(dataset.name)
        names = np.array(["train", "validation", "held-out or test data"])
        report_divided_groups(table, pd.Series(names[sides]), problems)
        problems.check()

    tested = [f"the held-out domain{'s' * (len(held) > 1)} {', '.join(held)}"] * bool(held)
    tested += ["the rows marked test"] * bool(marked_test.any())
    rule = [f"The test set is {' and '.join(tested)}."] if tested else []
    kept = np.ones(len(table), bool)
    notes = []
    for reason, leaking, drop in _leaks(dataset, sides):
        if count := int((leaking & kept).sum()):
            notes.append(f"{'Left out' if drop else 'Kept'} {count:,} training or validation image(s) that {reason}.")
            kept &= ~(leaking & drop)

    pool = np.flatnonzero(kept & (sides == _TRAIN))
    if not len(pool):
        why = " ".join(rule + notes) or "No row is marked train."
        fix = "" if is_held.all() else " Pass `--column split=` to ignore the split column."
        raise InputError(f"Nothing of {dataset.name} is left to train on. {why}{fix}")
    if (kept & (sides == _VALIDATION)).any():
        rule.append("The validation set is the rows marked validation.")
    elif validation:
        drawn, border, how = _draw_validation(dataset.select(pool), validation, np.random.default_rng(seed))
        sides[pool[drawn]], kept[pool[border]] = _VALIDATION, False
        rule.append(f"The validation set is a random {drawn.mean():.0%} of the training data (seed {seed}){how}")
    else:
        rule.append("There is no validation set.")
    train, checked, test = (dataset.select(kept & (sides == side)) for side in (_TRAIN, _VALIDATION, _TEST))
    return Splits(train, checked, test, " ".join(rule + notes))


def _domains_named(dataset: Dataset, names: Iterable[str]) -> list[str]:
    table = dataset.table
    domains = {text_key(domain): domain for domain in table["domain"].unique()}
    found = []
    for name in map(str, names):
        if text_key(name) not in domains:
            for column in table.columns[(table == name).any()]:
                raise InputError(f"{name!r} is no domain, but a value of {column!r}. Add --column domain={column}.")
            raise unknown("domain", name, domains.values())
        found.append(domains[text_key(name)])
    return list(dict.fromkeys(found))


def _leaks(dataset: Dataset, sides: Array) -> Iterator[tuple[str, Array, bool]]:
    """For each kind of leak into a later split: its description, the leaking rows, and whether to leave them out."""
    if sides.min(initial=_TEST) == sides.max(initial=_TRAIN):
        return
    yield "duplicate an image of another split", outranked(dataset.copies(), sides), True
    for codes in group_codes(dataset.table).values():
        yield "share a group with another split", outranked(codes, sides), True
    tiles = Tiles(dataset.footprints())
    touching = tiles.beside(sides == _TEST) | tiles.beside(sides >= _VALIDATION)
    # Official splits of map tiles, such as Inria's, do touch.
    yield "touch a map tile of another split", touching, dataset.options.drop_leaks


def _draw_validation(pool: Dataset, share: float, random: np.random.Generator) -> tuple[Array, Array, str]:
    """Which rows become validation, which are left out for touching those, and a description of the draw."""
    table, tiles = pool.table, Tiles(pool.footprints())
    ties = {_KEPT_WHOLE[role]: same_code(codes) for role, codes in group_codes(table).items()}
    if WINDOW in table and table["image"].nunique() == 1:  # One slide has only its own windows to validate on.
        ties.pop(_KEPT_WHOLE["source_image"], None)
    ties["duplicate images"] = same_code(pool.copies())
    solid = connect(len(pool), [*ties.values(), same_code(tiles.spots)])
    ties["touching map tiles"] = tiles.pairs()
    domains = pd.factorize(table["domain"])[0]
    units = _cut_mosaics(connect(len(pool), ties.values()), solid, domains, tiles, share, random)

    by_class = pool.task == "classification" and bool(pool.class_names)
    drawn = draw_units(units, pool.labels if by_class else None, domains, share, random)
    border = tiles.beside(drawn)
    whole = " and ".join(", ".join(name for name, pairs in ties.items() if len(pairs)).rsplit(", ", 1))
    if not drawn.any() or (drawn | border).all():
        raise InputError(
            f"No validation set can be drawn from the {len(pool):,} training example(s) of {pool.name} that leaves "
            f"every class something to train on{f' and keeps {whole} together' if whole else ''}. Add data, or mark "
            "the validation rows in a `split` column."
            + " To cut images into parts, pass --set data.window=SIDE."
            * (TASKS[pool.task].dense and len(pool) == 1)
        )
    strata = " and ".join(["class"] * by_class + ["domain"] * bool(domains.any()))
    how = (f", stratified by {strata}" if strata else "") + (f", keeping {whole} together." if whole else ".")
    return drawn, border, how + (f" Left out {border.sum():,} map tile(s) that touch it." if border.any() else "")


def _cut_mosaics(
    units: Array, solid: Array, domains: Array, tiles: Tiles, share: float, random: np.random.Generator
) -> Array:
    """Make one corner of each large mosaic a unit of its own: whole, a mosaic could never be part of validation.

    `solid` numbers the pieces that cannot be cut. The caller leaves out the tiles along the cut.
    """
    units = units.copy()
    large = (np.bincount(units)[units] > 2 * share * np.bincount(domains)[domains]) & (tiles.spots >= 0)
    for unit in np.unique(units[large]):
        rows = np.flatnonzero(units == unit)
        mapped = rows[tiles.spots[rows] >= 0]
        centres = tiles.centres[mapped]
        corner = centres[np.argmax(centres @ random.normal(size=3))]
        nearest = mapped[np.argsort(np.linalg.norm(centres - corner, axis=1), kind="stable")]
        cut = np.isin(solid, solid[nearest[: max(1, round(share * len(rows)))]])
        if (cut | tiles.beside(cut))[rows].mean() <= max(0.5, 2 * share):
            units[cut] = units.max() + 1
    return units


def draw_units(units: Array, labels: Array | None, domains: Array, share: float, random: np.random.Generator) -> Array:
    """Which rows are drawn: whole `units`, and never the last of a class. None are if that cannot be done.

    The strata are all rows, each domain, each class, and each class within each domain. Units are visited in random
    order, and one is taken if that brings the strata closer to their quotas, by squared error over stratum size.
    """
    from scipy.sparse import coo_array

    classes = np.zeros_like(domains) if labels is None else pd.factorize(labels)[0]
    cells = pd.factorize(domains * (classes.max() + 1) + classes)[0]
    kinds = [classes, domains, cells, np.zeros_like(domains)]
    starts = np.cumsum([0] + [kind.max() + 1 for kind in kinds])
    strata = np.concatenate([kind + start for kind, start in zip(kinds, starts[:-1], strict=True)])
    members = coo_array((np.ones(len(strata), int), (np.tile(units, len(kinds)), strata))).tocsr()

    # Plain lists: the loop is sequential, and NumPy's scalars would make it ten times slower.
    bounds, stratum_of, count_of = members.indptr.tolist(), members.indices.tolist(), members.data.tolist()
    totals = np.bincount(strata).tolist()
    after_classes, after_domains = starts[1:3].tolist()
    taken = [0] * len(totals)
    drawn = np.zeros(units.max() + 1, bool)

    def holding(unit: int) -> list[tuple[int, int]]:
        span = slice(bounds[unit], bounds[unit + 1])
        return list(zip(stratum_of[span], count_of[span], strict=True))

    def take(unit: int, protected: int) -> None:
        """Draw the unit, unless that empties one of the first `protected` strata."""
        if not drawn[unit] and all(s >= protected or taken[s] + count < totals[s] for s, count in holding(unit)):
            drawn[unit] = True
            for s, count in holding(unit):
                taken[s] += count

    order = random.permutation(np.unique(units)).tolist()
    for unit in order:
        if sum(count * (2 * share - (2 * taken[s] + count) / totals[s]) for s, count in holding(unit)) > 0:
            take(unit, protected=after_domains)

    # If domains cannot be divided, far too few rows were drawn. Then whole domains are drawn.
    sizes, quota = np.bincount(units).tolist(), share * len(units)
    if taken[-1] < quota / 2:
        for unit in order:
            if taken[-1] + sizes[unit] / 2 < quota:
                take(unit, protected=after_classes)
        for unit in sorted(order, key=sizes.__getitem__):
            if not taken[-1]:
                take(unit, protected=after_classes)
    return np.asarray(drawn[units])


def interleaved(groups: Array) -> Array:
    """Positions in `groups`: the first of each group, then the second of each, and so on."""
    return np.argsort(pd.Series(groups).groupby(groups).cumcount().to_numpy(), kind="stable")

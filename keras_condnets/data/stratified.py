"""Drawing a share of the rows in whole units, evenly over classes and domains."""

import numpy as np
import pandas as pd

from keras_condnets.tasks.task import Array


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

    # Where domains cannot be divided, that leaves far too little. Then whole domains have to serve.
    sizes, quota = np.bincount(units).tolist(), share * len(units)
    if taken[-1] < quota / 2:
        for unit in order:
            if taken[-1] + sizes[unit] / 2 < quota:
                take(unit, protected=after_classes)
        for unit in sorted(order, key=sizes.__getitem__):
            if not taken[-1]:
                take(unit, protected=after_classes)
    return np.asarray(drawn[units])

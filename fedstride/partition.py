"""Splits one dataset among sites, for simulations and trials.

Each function returns every site's row numbers, in order. Each row goes to exactly one site, and
the same arguments give the same split on every host.
"""

import heapq
from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedstride.common.errors import FedstrideError

__all__ = ["by_key", "dirichlet", "iid", "shards"]

Rows = NDArray[np.intp]


def iid(examples: int | Sized, sites: int, *, seed: int = 0) -> list[Rows]:
    """At random, in equal parts. `examples` is their number, or the dataset."""
    count = len(examples) if isinstance(examples, Sized) else examples
    return _group(_generator(sites, seed).permutation(count) % sites, sites)


def dirichlet(labels: ArrayLike, sites: int, alpha: float, *, seed: int = 0) -> list[Rows]:
    """Each class is shared out by a Dirichlet draw. The lower `alpha`, the more skewed."""
    if not 0 < alpha < np.inf:
        raise FedstrideError(f"A Dirichlet split needs alpha above 0, not {alpha}.")
    random, classes = _generator(sites, seed), _numbered(labels)
    owners = np.empty_like(classes)
    for rows in _group(classes, int(classes.max(initial=-1)) + 1):
        # Drawn as logarithms, since at a small alpha every gamma variate may round to 0.
        logs = np.log(random.gamma(alpha + 1, size=sites)) - random.exponential(size=sites) / alpha
        shares = np.exp(logs - logs.max())
        owners[rows] = random.choice(sites, len(rows), p=shares / shares.sum())
    return _group(owners, sites)


def shards(labels: ArrayLike, sites: int, per_site: int = 2, *, seed: int = 0) -> list[Rows]:
    """Sorted by label and cut into equal shards, of which each site draws `per_site`."""
    random, classes = _generator(sites, seed), _numbered(labels)
    if not 1 <= per_site <= len(classes) / sites:
        raise FedstrideError(
            f"{len(classes)} examples cannot give {sites} sites {per_site} shard(s) each."
        )
    order = np.lexsort((random.random(len(classes)), classes))
    shard = np.arange(len(classes)) * (sites * per_site) // len(classes)
    owners = np.empty_like(classes)
    owners[order] = (random.permutation(sites * per_site) % sites)[shard]
    return _group(owners, sites)


def by_key(keys: ArrayLike, sites: int | None = None, *, seed: int = 0) -> list[Rows]:
    """Rows with one key, such as a patient's, stay together.

    With no `sites`, each key is a site, in sorted order. Or else keys are dealt out so that the
    sites are of about one size.
    """
    groups = _numbered(keys)
    sizes = np.bincount(groups)
    if sites is None or sites == len(sizes):
        return _group(groups, len(sizes))
    if sites > len(sizes):
        raise FedstrideError(f"{len(sizes)} different keys cannot fill {sites} sites.")
    largest_first = np.lexsort((_generator(sites, seed).random(len(sizes)), -sizes))
    loads, owners = [(0, site) for site in range(sites)], np.empty_like(sizes)
    for group in largest_first:
        load, owners[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), int(owners[group])))
    return _group(owners[groups], sites)


def _generator(sites: int, seed: int) -> np.random.RandomState:
    """numpy's older generator, which promises the same numbers in every version."""
    if sites < 1:
        raise FedstrideError(f"A split needs 1 or more sites, not {sites}.")
    return np.random.RandomState(np.random.MT19937(seed))


def _numbered(values: ArrayLike) -> Rows:
    array: NDArray[Any] = np.asarray(values)
    if array.ndim != 1:
        raise FedstrideError(
            f"A split takes one label or key for each example, not shape {list(array.shape)}."
        )
    return np.unique(array, return_inverse=True)[1]


def _group(owners: Rows, count: int) -> list[Rows]:
    ends = np.bincount(owners, minlength=count).cumsum()
    return np.split(np.argsort(owners, kind="stable"), ends)[:count]

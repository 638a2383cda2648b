"""Finds what a function only writes, and what to put there so that an old answer hides no gap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from registry.workload.scalar.dtypes import is_float
from tuner.custom.values import Path
from tuner.runtime.memory import Array

Contents = Mapping[Path, Array]
# Runs the function with these in its arguments. It gives what is in them afterwards, and whether
# its whole outcome is the usual one.
Probe = Callable[[Contents], tuple[Contents, bool]]

_MOST_PROBED = 64  # Past so many parts, those of one argument are tried together.


def poisons(before: Contents, after: Contents, probe: Probe) -> dict[Path, Array]:
    """Wrong initial contents for each part that the function writes without reading."""
    paths = [x for x in before if x in after and before[x].size]
    paths = [x for x in paths if before[x].shape == after[x].shape]
    found: dict[Path, Array] = {}
    for _, together in itertools.groupby(paths, lambda x: x[0] if paths[_MOST_PROBED:] else x):
        found |= _poisons({x: before[x] for x in together}, after, probe)
    return found


def unlike(usual: Array) -> Array:
    """An array that differs in every element. Integers stay close, since they may be indices."""
    if usual.dtype.kind in "fc" or is_float(usual.dtype.name):
        return np.full_like(usual, np.nan)
    if usual.dtype.kind == "b":
        return np.array(~usual)
    if usual.dtype.kind in "iu":
        return np.where(usual > 0, usual - (usual > 0), usual + (usual <= 0))
    return np.full_like(usual, "?") if usual.dtype.kind in "OSU" else np.zeros_like(usual)


def _poisons(before: Contents, after: Contents, probe: Probe) -> Contents:
    integers = [x for x in before if before[x].dtype.kind == after[x].dtype.kind in "iu"]
    nudged = {x: _nudged(before[x], after[x]) for x in integers}
    # Native code crashes on wild indices, so integers first show that one element is overwritten.
    if integers and (all(nudged[x] is before[x] for x in integers) or not probe(nudged)[1]):
        return {}
    whole = {x: unlike(after[x]) for x in before}
    left, is_usual = probe(whole)
    if is_usual:
        return whole
    if any(x not in left or left[x].shape != whole[x].shape for x in whole):
        return {}
    # It may write a part alone, and leave the rest as it was.
    written = {x: (left[x] != whole[x]) & (left[x] == left[x]) for x in whole}
    partly = {x: np.where(written[x], whole[x], before[x]) for x in whole if written[x].any()}
    return partly if partly and probe(partly)[1] else {}


def _nudged(before: Array, after: Array) -> Array:
    """A copy with one element moved by 1, so that sorted offsets stay sorted. It is one that the
    function leaves equal: if it changes them all, an unwritten one shows without any poison."""
    equal = before == after
    places = np.flatnonzero(equal & (before > 0) if (equal & (before > 0)).any() else equal)
    if not places.size:
        return before
    moved = before.copy()
    moved.flat[places[0]] = unlike(before.flat[places[:1]])[0]
    return moved

"""A model's time, layer by layer, and that of a plan from those of its sites."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from registry.store.model_plan import LayerShare
from tuner.build.compiled import CompiledModel, LayerTime
from tuner.build.plans import OWN, Assignment, precision_of
from tuner.graph.model import Layer
from tuner.graph.sites import Site
from tuner.measure.race import alternate
from tuner.planning.samples import Sample

Shares: TypeAlias = tuple[LayerShare, ...]
Profiles: TypeAlias = list[list[LayerTime]]  # One model's, on each sample

TURN_SECONDS, _MOST_RUNS = 0.05, 20
# These times decide a plan for good, so they must outlast a busy moment.
_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 1.5, 4, 15


def profile_in_turns(
    runs: Sequence[CompiledModel], samples: Sequence[Sample]
) -> tuple[Iterator[list[Profiles]], float]:
    """Endless rounds with each model's profiles, and about how many seconds a turn takes."""
    started = time.perf_counter()
    for sample in samples:
        runs[0](sample.feeds)
    once = time.perf_counter() - started
    count = min(int(TURN_SECONDS / once) + 1, _MOST_RUNS)

    def turn(run: CompiledModel) -> Profiles:
        return [run.profile(sample.feeds, runs=count) for sample in samples]

    rounds = alternate([functools.partial(turn, x) for x in runs])
    return rounds, once * (count + 1)  # A profile also warms up.


def timed(runs: Sequence[CompiledModel], samples: Sequence[Sample]) -> list[Shares]:
    """The models take turns. A layer's time is the mean over the samples of its least in any round,
    and layers with one workload get one time."""
    rounds, turn_seconds = profile_in_turns(runs, samples)
    count = min(max(int(_SECONDS / turn_seconds), _LEAST_ROUNDS), _MOST_ROUNDS)
    by_model = zip(*itertools.islice(rounds, count), strict=True)
    return [_shares(run, own, samples[0].sizes) for run, own in zip(runs, by_model, strict=True)]


def _shares(run: CompiledModel, rounds: Sequence[Profiles], sizes: Mapping[str, int]) -> Shares:
    seconds = np.min([[[x.seconds for x in rows] for rows in each] for each in rounds], 0).mean(0)
    rows, hashes = rounds[0][0], workload_hashes(run, rounds[0][0], sizes)
    alike = defaultdict[object, list[float]](list)
    for n, (each, own) in enumerate(zip(hashes, seconds.tolist(), strict=True)):
        alike[each or n].append(own)
    return tuple(
        LayerShare(row.name, max(statistics.median(alike[each or n]), 1e-9), OWN, each)
        for n, (row, each) in enumerate(zip(rows, hashes, strict=True))
    )


def workload_hashes(
    run: CompiledModel, rows: Sequence[LayerTime], sizes: Mapping[str, int]
) -> list[str]:
    """For each row of a profile, at these sizes. Another runtime's steps have none."""
    known = {}
    for task in run.model.tasks:
        dims = task.workload.dims
        if sizes.keys() >= set(dims):
            known[task.workload, dims] = task.workload.bind(**{x: sizes[x] for x in dims}).hash
    layers = defaultdict[str, list[Layer]](list)
    for layer in reversed(run.model.layers):
        layers[layer.name].append(layer)
    own = (layers[row.name] if row.resolution.kind != "external" else [] for row in rows)
    return [known.get(each.pop().key, "") if each else "" for each in own]


def total(shares: Shares) -> float:
    return sum(share.seconds for share in shares)


def scaled(shares: Shares, factor: float) -> Shares:
    return tuple(share._replace(seconds=share.seconds * factor) for share in shares)


class SiteTimes:
    """Has the layers of the model with all its sites in each arithmetic. A layer belongs to the
    site whose node it is named after."""

    def __init__(self, sites: Sequence[Site], own: Shares) -> None:
        self.own, self._sites = own, sites
        self._owners = {node.name: n for n, site in enumerate(sites) for node in site.nodes}
        # Sites whose nodes have one name cannot be told apart, and share their layers evenly.
        self._leaders = [self._owners[site.nodes[-1].name] for site in sites]
        self._counts = Counter(self._leaders)
        self.layers: dict[str, dict[int, list[LayerShare]]] = {}
        self.add(OWN, own)

    def add(self, arithmetic: str, shares: Shares) -> None:
        self.layers[arithmetic] = by_site = defaultdict[int, list[LayerShare]](list)
        for share in (x for x in shares if x.name in self._owners):
            site = self._owners[share.name]
            by_site[site].append(share._replace(precision=precision_of(arithmetic)))

    def seconds(self, site: int, arithmetic: str) -> float:
        return total(self._of(site, arithmetic))

    def of_plan(self, assignment: Assignment) -> Shares:
        found, done = list[LayerShare](), set[int]()
        for share in self.own:
            if (leader := self._owners.get(share.name)) is None:
                found.append(share)
            elif leader not in done:
                done.add(leader)
                sites = (n for n, each in enumerate(self._leaders) if each == leader)
                found += (x for n in sites for x in self._of(n, assignment[n]))
        return tuple(found)

    def _of(self, site: int, arithmetic: str) -> Shares:
        leader = self._leaders[site]
        return scaled(tuple(self.layers[arithmetic][leader]), 1 / self._counts[leader])

"""Copies of a model that show what its layers read, and what rounding each one alone costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from registry.workload import Tensor, te
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Value, as_value
from tuner.graph.channels import Observer
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.base import Operator
from tuner.graph.operators.elementwise import Where
from tuner.graph.passes.precision import Narrowing, narrowed
from tuner.graph.sites import Site
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute
from tuner.planning.errors import Results, Run, error_of
from tuner.planning.samples import Sample
from tuner.runtime.memory import Array

_ROWS, _MOST_ROW_BYTES = 2048, 128 << 20  # Of all samples for a site; of all sites for a sample
_MOST_AXES = 8


class SomeRows(Operator):
    """[rows, channels], where the channels lie along `axis`. `places` has a number from 0 to 1 for
    each row and other axis."""

    axis: int
    typed_by = (None,)

    def define(self, x: View, places: View) -> View:
        axis = axis_in(self.axis, x.ndim)
        x = x.transpose([*(a for a in range(x.ndim) if a != axis), axis]).simple()

        def element(at: list[Value]) -> Value:
            sizes = enumerate(x.shape[:-1])
            row = (
                te.minimum(te.cast(places[[at[0], a % _MOST_AXES]] * n, "int64"), n - 1)
                for a, n in sizes
            )
            # Data may have left no rows, and those that are not finite count for nothing.
            is_filled = as_value(product(x.shape[:-1])) > 0
            return te.where(is_filled, te.cast(x[[*row, at[1]]], "float32"), math.nan)

        return compute([places.shape[0], x.shape[-1]], element, "rows")


def observed(
    graph: Graph,
    sites: Sequence[Site],
    samples: Sequence[Sample],
    compile: Callable[[Graph], Run],
    directions: bool,
) -> dict[str, dict[str, Array]]:
    """The statistics of what each site reads. `directions` are for rounding to four bits."""
    if not (sites := [site for site in sites if site.channels]):
        return {}
    room = _MOST_ROW_BYTES // (4 * sum(site.channels for site in sites))
    places = np.random.default_rng(0).random(
        (max(min(_ROWS // len(samples), 512, room), 16), _MOST_AXES), np.float32
    )
    taps = {
        site.name: Node(
            SomeRows(site.axis), (site.nodes[0].inputs[0], "\0places"), (f"\0rows {n}",), site.name
        )
        for n, site in enumerate(sites)
    }
    outputs = {node.outputs[0]: node.outputs[0] for node in taps.values()}
    tapped = replace(
        graph,
        nodes=(*graph.nodes, *taps.values()),
        outputs={**graph.outputs, **outputs},
        skip_padding=False,
        memo=dict(graph.memo),
    )
    run = compile(tapped.replacing({}, **{"\0places": places}))
    observers = {name: Observer(directions) for name in taps}
    for sample in samples:
        results = run(sample.feeds)
        for name, observer in observers.items():
            observer.add(results[taps[name].outputs[0]])
    found = ((name, vars(observer.channels(directions))) for name, observer in observers.items())
    return {
        name: {k: np.nan_to_num(x) for k, x in own.items() if x is not None} for name, own in found
    }


class Switches:
    """A model that computes these sites both ways, and is told which results to take."""

    def __init__(
        self, graph: Graph, chosen: Mapping[Site, Narrowing], compile: Callable[[Graph], Run]
    ) -> None:
        self._inputs = {site.name: f"\0switch {n}" for n, site in enumerate(chosen)}
        replaced, narrowings = {}, dict[Node, Narrowing]()
        for site, how in chosen.items():
            last, switch = site.nodes[-1], self._inputs[site.name]
            (result,), copies = last.outputs, _copied(site.nodes, switch)
            own = replace(last, outputs=(f"{result}\0own",))
            pick = Node(Where(), (switch, *copies[-1].outputs, *own.outputs), (result,), last.name)
            replaced[last], narrowings = (
                [own, *copies, pick],
                narrowings | dict.fromkeys(copies[: len(site.narrow_nodes(how.arithmetic))], how),
            )
        switches = {name: Tensor("", (1,), "bool") for name in self._inputs.values()}
        both = replace(
            graph.replacing(replaced), inputs={**graph.inputs, **switches}, memo=dict(graph.memo)
        )
        self._run = compile(narrowed(both, narrowings))

    def errors(self, samples: Sequence[Sample], most_runs: int) -> dict[str, float]:
        """Of the model, for each site alone. With too few runs, neighbours share one."""
        names = list(self._inputs)
        size = -(-len(names) // max(most_runs, 1))
        groups = [names[n : n + size] for n in range(0, len(names), size)]
        samples, squares = samples[: max(most_runs // len(groups), 1)], dict.fromkeys(names, 0.0)
        for sample in samples:
            want = self.run(sample, [])
            for group in groups:
                share = min(error_of(want, self.run(sample, group)), 1) ** 2 / len(group)
                squares |= {name: squares[name] + share / len(samples) for name in group}
        return {name: math.sqrt(total) for name, total in squares.items()}

    def run(self, sample: Sample, narrow: Sequence[str]) -> Results:
        switches = {switch: np.array([name in narrow]) for name, switch in self._inputs.items()}
        return self._run({**sample.feeds, **switches})


def _copied(nodes: Sequence[Node], suffix: str) -> list[Node]:
    names = {name: name + suffix for node in nodes for name in node.outputs if name}

    def renamed(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in values)

    return [Node(x.operator, renamed(x.inputs), renamed(x.outputs), x.name) for x in nodes]

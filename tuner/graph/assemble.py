"""From a graph to a model: run the passes, cut the stages into layers, and bind dimensions."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

from registry.errors import ArgumentError, ModelError, WorkloadError
from registry.workload import Tensor, Workload
from registry.workload.scalar import index
from registry.workload.scalar.index import as_index
from tuner.graph.data import as_view
from tuner.graph.define import Definition, Step, define, new_stages
from tuner.graph.external import ExternalStep
from tuner.graph.graph import External, Graph
from tuner.graph.model import Layer, LayerKey, Model, Wiring
from tuner.graph.passes.order import run_passes
from tuner.graph.passes.single_rows import following
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.quantized import elements
from tuner.graph.routine import Cut
from tuner.graph.sizes import Sizes
from tuner.graph.split import split
from tuner.graph.tensors import (
    Alias,
    Weight,
    alias,
    byte_size,
    copy_of,
    extract,
    require_proportion,
    storage,
)
from tuner.graph.values import parts_of
from tuner.graph.view import View
from tuner.serving.blueprint import CHECK, bound

_NAMED_NODES = 3


class UnsupportedError(ModelError):
    """`problems` has everything in a graph that cannot be defined, each with its nodes."""

    def __init__(self, problems: Mapping[str, Sequence[str]]) -> None:
        lines = ["it has parts that are not supported:"]
        for problem, given in problems.items():
            names = list(dict.fromkeys(given))
            more = f" and {len(names) - _NAMED_NODES} more" if names[_NAMED_NODES:] else ""
            lines.append(f"  {problem} (at {', '.join(map(repr, names[:_NAMED_NODES]))}{more})")
        super().__init__("\n".join(lines))
        self.problems = problems


def model_of(graph: Graph) -> Model:
    """Binding the fixed dimensions last gives the very workloads that the dynamic model has at
    these sizes, so records serve both. They are bound first only where that does not work."""
    general = run_passes(graph)
    if not graph.fixed:
        return replace(_assembled(general), source=graph)
    return replace(_bound_last(general) or _assembled(run_passes(with_sizes(graph))), source=graph)


def remade(model: Model, graph: Graph) -> Model:
    """From a changed copy of the model's graph, at the same sizes."""
    return _assembled(graph, model.wiring.sizes)


def specialised(graph: Graph, sizes: Sizes) -> Model:
    """The model of a graph that has been through the passes, for sizes that they took to be
    impossible."""
    return _assembled(unify_sizes(with_sizes(replace(graph, fixed=sizes))))


def with_sizes(graph: Graph) -> Graph:
    """Its fixed dimensions are numbers from the start."""
    settled = {index.dim(name): size for name, size in graph.fixed.items()}
    return replace(graph, settled=settled, memo={})


def checked_sizes(dims: Mapping[str, int], spellings: Mapping[str, str]) -> dict[str, int]:
    """The sizes that a user gave. `spellings` maps each other name of a dimension to its own."""
    if not isinstance(dims, Mapping):
        raise ArgumentError(f"dims maps names to sizes, as in {{'batch': 1}}; it is not {dims!r}")
    known = sorted(spellings.values())
    names = {**spellings, **{name: name for name in known}}
    for name, size in dims.items():
        if name not in names:
            raise ArgumentError(
                f"the model has no dimension {name!r}. It has: {', '.join(known) or 'none'}."
            )
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 0:
            raise ArgumentError(
                f"{name} must be one whole number from 0 up, not {size!r}. To tune at several "
                "sizes, leave it dynamic and give them to tune."
            )
    return {names[name]: int(size) for name, size in dims.items()}


def _bound_last(graph: Graph) -> Model | None:
    """None if the fixed sizes are not what the dynamic model takes for granted, or if they may tell
    what that has to find out in mid-call."""
    sizes, defined = dict(graph.fixed), define(graph)
    for dropped, kept in graph.settled.items():
        if (size := sizes.pop(dropped.name, None)) is not None and (var := as_index(kept).var):
            sizes.setdefault(var.name, size)
    tied = ((graph.fixed.get(var.name), kept) for var, kept in graph.settled.items())
    agree = all(size is None or bound(kept, sizes) == size for size, kept in tied)
    hold = all(need.holds(sizes) for x in defined.steps for need in x.assumed.requirements)
    if agree and hold and not (defined.problems or defined.fault or defined.controls):
        with contextlib.suppress(WorkloadError):  # Such as the largest of no elements
            return _assembled(graph, sizes)
    return None


def _assembled(graph: Graph, sizes: Sizes | None = None) -> Model:
    """`sizes` are bound in its layers."""
    defined, sizes = define(graph), sizes or {}
    if defined.fault or defined.problems:
        raise defined.fault or UnsupportedError(defined.problems)
    labels = {stage: step.node.name for step in defined.all_steps for stage in step.stages}
    steps = [_external(x, op) for x in defined.steps if isinstance(op := x.node.operator, External)]
    checks = {stage: text for x in defined.steps for stage, text in x.assumed.checks.items()}
    for step in defined.all_steps:
        for stage, message in step.assumed.checks.items():
            new_stages(View.of(stage), labels, CHECK + message)
    outputs, passed = _outputs(graph, defined, labels)
    read = (x for step in steps for x in step.reads.values() if isinstance(x, Tensor))
    roots = [*checks, *(x for x in read if not x.constant), *outputs.values()]
    changed = (cut := Cut(defined.controls, roots, defined.scope.late)).changed
    labels |= {new: labels[old] for old, new in changed.items() if old in labels}
    outputs = {name: following(x, changed) for name, x in outputs.items()}
    steps = [_reading(step, changed) for step in steps]
    layers = _layers(printable(graph.name), cut, labels, sizes)
    needs = dict.fromkeys(need for x in defined.steps for need in x.assumed.requirements)
    wiring = Wiring(defined.inputs, outputs, sizes, tuple(needs), cut.routine)
    model = Model(graph.name, layers, wiring, graph)
    return split(model, steps, passed) if steps else model


def _external(step: Step, operator: External) -> ExternalStep:
    reads = {
        name: alias(x.stored(), x.shape) if isinstance(x, View) else x
        for name, x in step.reads.items()
    }
    writes = {name: elements(x.held).base if x else None for name, x in step.results.items()}
    original = step.node.sources[0].original
    return ExternalStep(step.node.name, operator.label, operator.reason, reads, writes, original)


def _reading(step: ExternalStep, changed: Mapping[Tensor, Tensor]) -> ExternalStep:
    reads = {
        a: following(x, changed) if isinstance(x, Tensor) else x for a, x in step.reads.items()
    }
    return replace(step, reads=reads)


def _outputs(
    graph: Graph, defined: Definition, labels: dict[Tensor, str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each in memory of its own, and apart from those, the ones that no tensor can describe."""
    outputs: dict[str, Tensor] = {}
    passed: dict[str, str] = {}
    for name, source in graph.outputs.items():
        if source not in defined.values:
            raise ModelError(f"no node computes its output {name!r}")
        if (value := defined.values[source]) is None:
            passed[name] = source
            continue
        for suffix, x in parts_of(value).items():
            new_stages(view := as_view(x), labels, name)
            stage = storage(view.stored())
            is_given = stage.body is None and (stage.constant or stage in defined.inputs.values())
            if is_given or stage in map(storage, outputs.values()):
                stage = copy_of(stage)
            outputs[name + suffix] = Alias("", view.shape, view.dtype, of=stage)
    return outputs, passed


def _layers(name: str, cut: Cut, labels: Mapping[Tensor, str], sizes: Sizes) -> tuple[Layer, ...]:
    layers = []
    distinct: dict[LayerKey, Workload] = {}
    for stages in cut.groups:
        workload, sources = extract(stages)
        reductions = (stage for stage in stages if stage.reducer and workload.anchor.reducer)
        main = max(reductions, key=lambda stage: len(stage.extents), default=stages[-1])
        label = labels.get(main, main.name)
        if (key := (workload, workload.dims)) not in distinct:
            own = workload.bind(**{dim: sizes[dim] for dim in workload.dims if dim in sizes})
            distinct[key] = Workload(own.inputs, own.outputs, f"{name}:{label}")
        layers.append(
            Layer(label, distinct[key], tuple(map(cut.at_home, sources)), cut.home(stages[-1]))
        )
    _require_room(layers)
    return tuple(layers)


def _require_room(layers: Sequence[Layer]) -> None:
    """Each layer keeps its weights, and whatever it computes from them alone."""
    weights = [x for layer in layers for x in layer.sources if isinstance(x, Weight)]
    made = [stage for layer in layers for stage in layer.workload.stages if stage.constant]
    sizes = [byte_size(x) for x in (*weights, *made) if not x.dims]
    require_proportion(max(sizes, default=0), weights)
    require_proportion(sum(sizes), weights, times=4)


def printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:80]

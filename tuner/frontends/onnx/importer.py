"""Converts a network's nodes, in order, into one graph of stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from registry.workload import Tensor
from registry.workload.scalar import index
from registry.workload.scalar.index import Extent, as_extent, as_index
from registry.workload.tensor import define
from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.folding import fold_sizes
from tuner.frontends.onnx.node import Call, Data, Node, as_view, folded
from tuner.frontends.onnx.operators import OPERATORS, refusal
from tuner.graph.errors import ModelError
from tuner.graph.sizes import Requirement, SameSize, Sizes
from tuner.graph.tensors import Alias, storage
from tuner.graph.view import View

_NAMED_NODES = 3


@dataclass
class Graph:
    """`same` maps each dimension that turned out to equal another size to that one.

    Each output is stored by a stage of its own. `nodes` names the node that a stage comes from.
    """

    inputs: dict[str, Tensor]
    same: dict[index.Var, Extent]
    outputs: dict[str, Tensor] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    nodes: dict[Tensor, str] = field(default_factory=dict)


def convert(network: Network, sizes: Sizes) -> Graph:
    """One error lists everything in the network that is not supported."""
    same: dict[index.Var, Extent] = {}
    while True:
        try:
            return _convert(network, sizes, same)
        except SameSize as found:
            new = {found.dropped: found.kept}
            same = {a: as_extent(as_index(b).substitute(new)) for a, b in same.items()} | new


def _convert(network: Network, sizes: Sizes, same: dict[index.Var, Extent]) -> Graph:
    given = same | {index.dim(name): size for name, size in sizes.items()}
    inputs = {
        name: replace(x, shape=tuple(as_extent(as_index(n).substitute(given)) for n in x.shape))
        for name, x in network.inputs.items()
    }
    graph = Graph(inputs, same)
    values = network.constants | {name: View.of(x) for name, x in inputs.items()}
    problems: dict[str, list[str]] = {}
    used = {name for node in network.nodes for name in node.inputs} | set(network.outputs)
    for name, reason in network.refused.items():
        if name in used:
            problems.setdefault(reason, []).append(name)

    for node in network.nodes:
        try:
            values |= _results(node, network.opset, values, graph, used, bool(problems))
        except SameSize:
            raise
        # A malformed node fails in the arithmetic on its attributes and shapes.
        except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
            problems.setdefault(f"{node.op}: {error}", []).append(node.name)
    for name in network.outputs:
        if name in values:
            graph.outputs[name] = _output(as_view(values[name]), graph)
        elif not problems:
            raise ModelError(f"no node computes its output {name!r}")
    if problems:
        raise ModelError(_listed(problems, graph))
    return graph


def _results(
    node: Node, opset: int, values: Mapping[str, Data], graph: Graph, used: set[str], failed: bool
) -> dict[str, Data]:
    missing = [name for name in node.inputs if name and name not in values]
    call = Call(node, opset, [values.get(name) for name in node.inputs], graph.requirements)
    result = None if missing else fold_sizes(call)
    if result is not None:
        return {node.outputs[0]: result}
    if node.op not in OPERATORS and node.op != "If":
        raise ModelError(refusal(node.op))
    if missing:
        if failed:  # What it reads could not be converted, and that is reported already.
            return {}
        raise ModelError(f"no earlier node computes its input {missing[0]!r}")
    converted = _taken(call, values, graph) if node.op == "If" else OPERATORS[node.op](call)
    results = [converted] if isinstance(converted, View | np.ndarray) else list(converted)
    if any(name and name in used for name in node.outputs[len(results) :]):
        raise ModelError(f"outputs after the first {len(results)} are not supported")
    named = {n: folded(x) for n, x in zip(node.outputs, results, strict=False) if n and n in used}
    stack = [storage(x.base) for x in named.values() if isinstance(x, View)]
    while stack:
        if (stage := stack.pop()).body is not None and stage not in graph.nodes:
            graph.nodes[stage] = node.name
            stack += map(storage, stage.producers)
    return named


def _taken(call: Call, outside: Mapping[str, Data], graph: Graph) -> list[Data]:
    """The results of an `If` that shapes decide, as exporters write for `squeeze`."""
    branch = call.attribute("then_branch" if call.needed(0)[0] else "else_branch")
    values = {**outside, **branch.constants}
    used = {name for node in branch.nodes for name in node.inputs} | set(branch.outputs)
    for node in branch.nodes:
        try:
            values |= _results(node, call.opset, values, graph, used, failed=False)
        except SameSize:
            raise
        except ModelError as error:
            raise ModelError(f"in its branch, {node.op}: {error}") from None
    return [values[name] for name in branch.outputs]


def _output(view: View, graph: Graph) -> Tensor:
    stage = storage(view.stored())
    if stage.body is None or stage in map(storage, graph.outputs.values()):
        source = stage
        stage = define(source.shape, lambda *at: source[at], "copy")
    return Alias("", view.shape, view.dtype, of=stage)


def _listed(problems: Mapping[str, list[str]], graph: Graph) -> str:
    lines = ["it has parts that are not supported:"]
    for problem, names in problems.items():
        more = f" and {len(names) - _NAMED_NODES} more" if names[_NAMED_NODES:] else ""
        lines.append(f"  {problem} (at {', '.join(map(repr, names[:_NAMED_NODES]))}{more})")
    dims = sorted({var.name for x in graph.inputs.values() for var in x.dims})
    if dims and not all(problem.endswith("not supported") for problem in problems):
        example = ", ".join(f"{name!r}: 1" for name in dims)
        lines.append(f"Fixing its dimensions may help: load_onnx(path, dims={{{example}}}).")
    return "\n".join(lines)

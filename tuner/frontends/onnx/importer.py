"""Converts a network's nodes, in order, into one graph of stages."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.folding import fold_sizes
from tuner.frontends.onnx.node import Call, Node
from tuner.frontends.onnx.operators import OPERATORS, refusal
from tuner.graph.data import Data
from tuner.graph.errors import ModelError
from tuner.graph.graph import Graph
from tuner.graph.sizes import SameSize
from tuner.graph.view import View

_NAMED_NODES = 3


def convert(network: Network, graph: Graph) -> None:
    """One error lists everything in the network that is not supported."""
    values = network.constants | {name: graph.input(name) for name in network.inputs}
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
            graph.output(name, values[name])
        elif not problems:
            raise ModelError(f"no node computes its output {name!r}")
    if problems:
        raise ModelError(_listed(problems, graph))


def _results(
    node: Node, opset: int, values: Mapping[str, Data], graph: Graph, used: set[str], failed: bool
) -> dict[str, Data]:
    missing = [name for name in node.inputs if name and name not in values]
    operands = [values.get(name) for name in node.inputs]
    call = Call(node, opset, operands, graph.assumptions(node.name))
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
    named = zip(node.outputs, results, strict=False)
    return {name: graph.add(node.name, x) for name, x in named if name and name in used}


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

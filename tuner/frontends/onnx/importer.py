"""Converts a network's nodes, in order, into one graph of stages."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from registry.workload import Tensor as Placeholder
from registry.workload.scalar.dtypes import is_float, is_half
from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.folding import fold_sizes
from tuner.frontends.onnx.node import Call, Node
from tuner.frontends.onnx.operators import OPERATORS, refusal
from tuner.graph.data import Data, as_view, dtype_of, folded, size_array
from tuner.graph.errors import ModelError
from tuner.graph.external import Runtime
from tuner.graph.graph import Graph
from tuner.graph.ops.pointwise import cast
from tuner.graph.ops.precision import Tensor, real
from tuner.graph.ops.quantized import Quantized
from tuner.graph.sizes import SameSize
from tuner.graph.view import View

_NAMED_NODES = 3
# These pick among the elements of their first input, and so need not widen it.
_MOVES = frozenset(
    "DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice "  # noqa: SIM905
    "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze".split()
)
_SET_THEIR_TYPE = frozenset(("Cast", "ConstantOfShape", "EyeLike", "DynamicQuantizeLinear"))
_TYPED_BY = {"CastLike": 1, "OneHot": 2}  # The first input that may give the result's type


class _Value(NamedTuple):
    """`dtype` is the file's. Between operators, what has 16 bits there is held in float32.

    If `rounded`, it comes from something quantised.
    """

    tensor: Tensor
    dtype: str
    rounded: bool = False


class Fallback(Runtime, Protocol):
    def results(
        self, node: Node, operands: Mapping[str, Data | None], reason: str
    ) -> Mapping[str, Placeholder | None]:
        """What a node that is not converted gives, by name. None is a value of no known type."""


def convert(
    network: Network,
    precision: str | None,
    dims: Sequence[str],
    fallback: Fallback | None,
    graph: Graph,
) -> None:
    """Without a `fallback`, one error lists everything in the network that is not supported.
    `dims` were not fixed."""
    given = {name: _settled(x, graph) for name, x in network.constants.items()}
    given |= {name: graph.input(name) for name in network.inputs}
    values = {name: _Value(x, dtype_of(x)) for name, x in given.items()}
    problems: dict[str, list[str]] = {}
    used = {name for node in network.nodes for name in node.inputs} | set(network.outputs)
    opaque = {name: name for name in network.unread if fallback}  # Each with its first name
    for name, reason in network.refused.items():
        if name in used and name not in opaque:
            problems.setdefault(reason, []).append(name)

    converter, graph.runtime = _Converter(network.opset, precision, graph, network.unread), fallback
    for node in network.nodes:
        assumed = len(graph.requirements)
        if node.op == "Identity" and node.origin is None and node.inputs[0] in opaque:
            opaque[node.outputs[0]] = opaque[node.inputs[0]]
            continue
        try:
            if not opaque.keys().isdisjoint(node.inputs) and not node.converter:
                raise ModelError("it reads a value whose type is unknown or not supported")
            values |= converter.results(node, values, used, bool(problems))
        except SameSize:
            raise
        # A malformed node fails in the arithmetic on its attributes and shapes.
        except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
            if fallback and all(x in values or x in opaque for x in filter(None, node.inputs)):
                del graph.requirements[assumed:]
                results = converter.external(node, values, fallback, str(error))
                values |= {name: _Value(x, x.dtype) for name, x in results.items() if x}
                opaque |= {name: name for name, x in results.items() if x is None}
            else:
                problems.setdefault(f"{node.op}: {error}", []).append(node.name)
    for name in network.outputs:
        if name in values:
            graph.output(name, converter.typed(name, values[name]))
        elif name in opaque and name not in network.unread:
            graph.passed[name] = opaque[name]
        elif not problems:
            raise ModelError(f"no node computes its output {name!r}")
    if problems:
        raise ModelError(_listed(problems, dims, offers=fallback is None))


def _settled(x: Data, graph: Graph) -> Data:
    if isinstance(x, View) or x.dtype != object:
        return x
    return size_array([graph.size(size) for size in x.flat], x.shape)


class _Converter(NamedTuple):
    opset: int
    precision: str | None
    graph: Graph
    unread: Container[str]

    def results(
        self, node: Node, values: Mapping[str, _Value], used: set[str], failed: bool
    ) -> dict[str, _Value]:
        missing = [name for name in node.inputs if name and name not in values]
        given = [values.get(name) for name in node.inputs]
        call = Call(
            node,
            self.opset,
            [x and x.tensor for x in given],
            self.graph.assumptions(node.name),
            [x and x.dtype for x in given],
            any(x and x.rounded for x in given),
            self.precision or node.precision,
            node.op in _MOVES,
        )
        if not missing and (result := fold_sizes(call)) is not None:
            return {node.outputs[0]: _Value(result, dtype_of(result))}
        if node.op not in OPERATORS and node.op != "If" and not node.converter:
            raise ModelError(refusal(node.op))
        if missing and not node.converter:
            if failed:  # What it reads could not be converted, and that is reported already.
                return {}
            raise ModelError(f"no earlier node computes its input {missing[0]!r}")
        if node.op == "If":
            results = self._taken(call, values)
        else:
            results = [_typed(call, n, x) for n, x in enumerate(_converted(call))]
        if any(name and name in used for name in node.outputs[len(results) :]):
            raise ModelError(f"outputs after the first {len(results)} are not supported")
        named = zip(node.outputs, results, strict=False)
        return {name: self._added(node, x) for name, x in named if name and name in used}

    def external(
        self, node: Node, values: Mapping[str, _Value], fallback: Fallback, reason: str
    ) -> dict[str, View | None]:
        reads = {x: self.typed(x, values[x]) if x in values else None for x in node.inputs if x}
        writes = fallback.results(node, reads, reason)
        held = {name: x for name, x in reads.items() if x is not None or name not in self.unread}
        return self.graph.external(node.name, (node.op, reason), held, writes, node)

    def typed(self, name: str, value: _Value) -> Data:
        """As the file has it."""
        x = real(value.tensor) if isinstance(value.tensor, Quantized) else value.tensor
        return x if dtype_of(x) == value.dtype else self.graph.add(name, cast(x, value.dtype))

    def _added(self, node: Node, value: _Value) -> _Value:
        if isinstance(x := value.tensor, Quantized):
            values = as_view(self.graph.add(node.name, x.values))
            return value._replace(tensor=x._replace(values=values))
        return value._replace(tensor=self.graph.add(node.name, x))

    def _taken(self, call: Call, outside: Mapping[str, _Value]) -> list[_Value]:
        """The results of an `If` that shapes decide, as exporters write for `squeeze`."""
        branch = call.attribute("then_branch" if call.needed(0)[0] else "else_branch")
        values = {**outside, **{n: _Value(x, dtype_of(x)) for n, x in branch.constants.items()}}
        used = {name for node in branch.nodes for name in node.inputs} | set(branch.outputs)
        for node in branch.nodes:
            try:
                values |= self.results(node, values, used, failed=False)
            except SameSize:
                raise
            except ModelError as error:
                raise ModelError(f"in its branch, {node.op}: {error}") from None
        return [values[name] for name in branch.outputs]


def _converted(call: Call) -> list[Tensor]:
    """What only moves or picks the elements of a quantised tensor does so to its integers."""
    op, x = call.node.op, call.given(0) if call.has(0) else None
    if isinstance(x, Quantized) and op == "Transpose":
        return [x.transpose(call.attribute("perm", range(x.values.ndim)[::-1]))]
    if isinstance(x, Quantized) and not x.scale.ndim and x.block == 1 and x.varies_only_along():
        rises = isinstance(x.scale, np.ndarray) and x.scale > 0 and x.is_bytes
        if op in _MOVES or (op == "MaxPool" and rises):
            moved = _converted(replace(call, operands=[x.values, *call.operands[1:]]))
            return [x._replace(values=as_view(real(each)), axis=0) for each in moved]
    halves = {dtype_of(x) for x in call.operands if isinstance(x, View) and is_half(x.dtype)}
    if op == "Concat" and halves:  # So that a cache in 16 bits grows in place.
        parts = (real(x) if isinstance(x, Quantized) else x for x in call.operands if x is not None)
        call = replace(call, operands=[folded(cast(x, *halves)) for x in parts], as_given=True)
    results = (call.node.converter or OPERATORS[op])(call)
    return [*results] if isinstance(results, list) else [results]


def _typed(call: Call, position: int, x: Tensor) -> _Value:
    """A float has the type of the first float that its node reads."""
    op = call.node.op
    dtype = "float32" if isinstance(x, Quantized) else dtype_of(x)
    is_statistic = op.endswith("Normalization") and position in (1, 2)
    if dtype == "float32" and op not in _SET_THEIR_TYPE and not is_statistic:
        floats = [each for each in call.dtypes[_TYPED_BY.get(op, 0) :] if each and is_float(each)]
        dtype = floats[0] if floats and is_half(floats[0]) else dtype
    is_quantised = isinstance(x, Quantized) or op.endswith("Integer")
    return _Value(x, dtype, call.rounded or is_quantised)


def _listed(problems: Mapping[str, list[str]], dims: Sequence[str], offers: bool) -> str:
    lines = ["it has parts that are not supported:"]
    for problem, names in problems.items():
        more = f" and {len(names) - _NAMED_NODES} more" if names[_NAMED_NODES:] else ""
        lines.append(f"  {problem} (at {', '.join(map(repr, names[:_NAMED_NODES]))}{more})")
    if dims and not all(problem.endswith("not supported") for problem in problems):
        example = ", ".join(f"{name!r}: 1" for name in dims)
        lines.append(f"Fixing its dimensions may help: load_onnx(path, dims={{{example}}}).")
    if offers:
        lines.append("With fallback=True, or --fallback, ONNX Runtime runs such parts.")
    return "\n".join(lines)

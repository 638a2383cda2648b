"""Converts a network's nodes, in order, into one graph of stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from registry.errors import WorkloadError
from registry.workload import Tensor as Placeholder
from registry.workload.scalar.dtypes import is_half
from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.folding import fold_sizes
from tuner.frontends.onnx.node import NIBBLES, Call, Node
from tuner.frontends.onnx.operators import OPERATORS, refusal
from tuner.frontends.onnx.result_types import result_type
from tuner.frontends.onnx.rounding import MOVES, Rounding, rounding_of
from tuner.graph.data import Data, as_view, dtype_of, folded, size_array
from tuner.graph.errors import ModelError
from tuner.graph.external import Runtime
from tuner.graph.graph import Graph
from tuner.graph.ops.pointwise import cast
from tuner.graph.ops.precision import Tensor, real
from tuner.graph.ops.quantized import Quantized
from tuner.graph.sizes import SameSize, bound
from tuner.graph.view import View

_NAMED_NODES = 3
_TRIAL_SIZE = 64

_Problems = dict[str, list[str]]  # The nodes that have each


class _Value(NamedTuple):
    """`dtype` is the file's. Between operators, what has 16 bits there may be held in float32, and
    what has four is held in bytes.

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
    if problems := _fill(network, precision, fallback, graph):
        helps = dims and not fallback and _come_from_sizes(problems, network, precision)
        raise ModelError(_listed(problems, dims if helps else (), offers=fallback is None))


def _fill(
    network: Network, precision: str | None, fallback: Fallback | None, graph: Graph
) -> _Problems:
    given = {name: _settled(x, graph) for name, x in network.constants.items()}
    given |= {name: graph.input(name) for name in network.inputs}
    values = {name: _Value(x, dtype_of(x)) for name, x in given.items()}
    for name in network.unread.keys() & values.keys():
        values[name] = _Value(given[name], network.dtypes[name])
    problems: _Problems = {}
    used = {name for node in network.nodes for name in node.inputs} | set(network.outputs)
    opaque = {name: name for name in network.unread if fallback and name not in values}
    for name, reason in network.refused.items():
        if name in used and name not in opaque:
            problems.setdefault(reason, []).append(name)

    converter, graph.runtime = _Converter(network, precision, graph, rounding_of(network)), fallback
    for node in network.nodes:
        assumed = len(graph.requirements)
        if node.op == "Identity" and node.origin is None and node.inputs[0] in opaque:
            opaque[node.outputs[0]] = opaque[node.inputs[0]]  # It keeps its first name.
            continue
        try:
            if not opaque.keys().isdisjoint(node.inputs) and not node.converter:
                raise ModelError("it reads a value whose type is unknown or not supported")
            values |= converter.results(node, values, used, bool(problems))
        except SameSize:
            raise
        except (ModelError, WorkloadError) as error:
            if fallback and all(x in values or x in opaque for x in filter(None, node.inputs)):
                del graph.requirements[assumed:]
                results = converter.external(node, values, fallback, str(error))
                values |= {name: _Value(x, x.dtype) for name, x in results.items() if x}
                opaque |= {name: name for name, x in results.items() if x is None}
            else:
                problems.setdefault(f"{node.op}: {error}", []).append(node.name)
        # A malformed node fails in the arithmetic on its attributes and shapes, and so does a bug.
        except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
            raise ModelError(
                f"converting its node {node.name!r} ({node.op}) raised {error!r}. Unless that "
                "node is malformed, this is a bug in tunebook: please report it"
            ) from error
    for name in network.outputs:
        if name in values:
            graph.output(name, converter.typed(name, values[name]))
        elif name in opaque and name not in network.unread:
            graph.passed[name] = opaque[name]
        elif not problems:
            raise ModelError(f"no node computes its output {name!r}")
    return problems


def _come_from_sizes(problems: _Problems, network: Network, precision: str | None) -> bool:
    """Whether none of them comes again in the same words when all dimensions are fixed."""
    if any(problem.endswith("not supported") for problem in problems):
        return False

    def vanish_at(size: int) -> bool:
        sizes = {var.name: size for x in network.inputs.values() for var in x.dims}
        inputs = {
            name: replace(x, shape=tuple(bound(n, sizes) for n in x.shape))
            for name, x in network.inputs.items()
        }
        try:
            return problems.keys().isdisjoint(_fill(network, precision, None, Graph(inputs)))
        except (ModelError, WorkloadError):
            return False

    return vanish_at(_TRIAL_SIZE) or vanish_at(1)  # At 1, everything broadcasts.


def _settled(x: Data, graph: Graph) -> Data:
    if isinstance(x, View) or x.dtype != object:
        return x
    return size_array([graph.size(size) for size in x.flat], x.shape)


class _Converter(NamedTuple):
    network: Network
    precision: str | None
    graph: Graph
    rounding: Rounding

    def results(
        self, node: Node, values: Mapping[str, _Value], used: set[str], failed: bool
    ) -> dict[str, _Value]:
        missing = [name for name in node.inputs if name and name not in values]
        given = [values.get(name) for name in node.inputs]
        call = Call(
            node,
            self.network.opset,
            [x and x.tensor for x in given],
            self.graph.assumptions(node.name),
            [x and x.dtype for x in given],
            any(x and x.rounded for x in given),
            self.precision or node.precision,
            node.op in MOVES,
        )
        if not missing and (result := fold_sizes(call)) is not None:
            return {node.outputs[0]: _Value(result, dtype_of(result))}
        if node.op not in OPERATORS and node.op != "If" and not node.converter:
            if missing and failed and node.op == "ReduceProd":  # It may have been one of sizes.
                return {}
            raise ModelError(refusal(node.op))
        if missing and not node.converter:
            if failed:  # What it reads could not be converted, and that is reported already.
                return {}
            raise ModelError(f"no earlier node computes its input {missing[0]!r}")
        if node.op == "If":
            results = self._taken(call, values)
        else:
            made = _converted(self._narrowed(call))
            results = [self._in_its_type(call, n, x) for n, x in enumerate(made)]
        extra = [(n, x) for n, x in enumerate(node.outputs) if n >= len(results) and x in used]
        unread = [] if node.converter else call.unread
        if parts := [*unread, *(f"its output {n} ({x!r})" for n, x in extra if x)]:
            raise ModelError(f"{' and '.join(parts)} {'are' if parts[1:] else 'is'} not supported")
        named = zip(node.outputs, results, strict=False)
        return {name: self._added(node, x) for name, x in named if name and name in used}

    def external(
        self, node: Node, values: Mapping[str, _Value], fallback: Fallback, reason: str
    ) -> dict[str, View | None]:
        unread = self.network.unread
        reads = {
            x: self.typed(x, values[x]) if x in values and x not in unread else None
            for x in filter(None, node.inputs)
        }
        writes = fallback.results(node, reads, reason)
        held = {name: x for name, x in reads.items() if name not in unread}
        return self.graph.external(node.name, (node.op, reason), held, writes, node)

    def typed(self, name: str, value: _Value) -> Data:
        """As the file has it."""
        if value.dtype in NIBBLES.values():
            raise ModelError(f"giving out {name!r}, which has four bits, is not supported")
        x = real(value.tensor) if isinstance(value.tensor, Quantized) else value.tensor
        return x if dtype_of(x) == value.dtype else self.graph.add(name, cast(x, value.dtype))

    def _type_of(self, call: Call, position: int) -> str | None:
        names = call.node.outputs[position:]
        return (names and self.network.dtypes.get(names[0])) or result_type(call, position)

    def _narrowed(self, call: Call) -> Call:
        """A join that is seen in 16 bits is made in them, so that a cache grows in place."""
        if call.node.op != "Concat" or self.rounding.exposed.isdisjoint(call.node.outputs):
            return call
        dtype = self._type_of(call, 0) or ""
        if not any(
            isinstance(x, View) and x.dtype == dtype and is_half(dtype) for x in call.operands
        ):
            return call
        parts = (real(x) if isinstance(x, Quantized) else x for x in call.operands if x is not None)
        return replace(call, operands=[folded(cast(x, dtype)) for x in parts], as_given=True)

    def _in_its_type(self, call: Call, position: int, x: Tensor) -> _Value:
        held = "float32" if isinstance(x, Quantized) else dtype_of(x)
        dtype = self._type_of(call, position) or held
        is_quantised = isinstance(x, Quantized) or call.node.op.endswith("Integer")
        is_shared = not self.rounding.shared.isdisjoint(call.node.outputs[position : position + 1])
        may_be_wider = dtype in NIBBLES.values() or (
            held == "float32" and is_half(dtype) and not is_shared
        )
        if held != dtype and not may_be_wider:
            x = cast(real(x), dtype)
        return _Value(x, dtype, call.rounded or is_quantised)

    def _added(self, node: Node, value: _Value) -> _Value:
        if isinstance(x := value.tensor, Quantized):
            values = as_view(self.graph.add(node.name, x.values))
            return value._replace(tensor=x._replace(values=values))
        return value._replace(tensor=self.graph.add(node.name, x))

    def _taken(self, call: Call, outside: Mapping[str, _Value]) -> list[_Value]:
        """The results of an `If` that shapes decide, as exporters write for `squeeze`."""
        call.ignore(
            "then_branch", "else_branch", *range(1, len(call.operands))
        )  # The branches' own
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
    op, x = call.node.op, call.given(0) if call.has(0) and call.node.op != "Constant" else None
    if isinstance(x, Quantized) and op == "Transpose":
        return [x.transpose(call.attribute("perm", range(x.values.ndim)[::-1]))]
    if isinstance(x, Quantized) and not x.scale.ndim and x.block == 1 and x.varies_only_along():
        rises = isinstance(x.scale, np.ndarray) and x.scale > 0 and x.is_bytes
        if op in MOVES or (op == "MaxPool" and rises):
            moved = _converted(replace(call, operands=[x.values, *call.operands[1:]]))
            return [x._replace(values=as_view(real(each)), axis=0) for each in moved]
    results = (call.node.converter or OPERATORS[op])(call)
    return [*results] if isinstance(results, list) else [results]


def _listed(problems: _Problems, dims: Sequence[str], offers: bool) -> str:
    lines = ["it has parts that are not supported:"]
    for problem, names in problems.items():
        more = f" and {len(names) - _NAMED_NODES} more" if names[_NAMED_NODES:] else ""
        lines.append(f"  {problem} (at {', '.join(map(repr, names[:_NAMED_NODES]))}{more})")
    if dims:
        example = ", ".join(f"{name!r}: 1" for name in dims)
        lines.append(f"Fixing its dimensions may help: load_onnx(path, dims={{{example}}}).")
    if offers:
        lines.append("With fallback=True, or --fallback, ONNX Runtime runs such parts.")
    return "\n".join(lines)

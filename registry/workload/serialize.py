"""Workloads as JSON. What is read is untrusted, and is checked as a definition in Python is.

A stage's `body` is a list of nodes whose last is the result. Nodes refer to earlier nodes, and
to earlier tensors (inputs first), by position:

    ["index", index]  ["const", dtype, value]  ["load", tensor, *nodes]  [operation, dtype, *nodes]

An index is an integer or `[constant, [coefficient, term], ...]`. A term is an axis's position
(reduction axes last), a dimension's name, or `[operation, *indices]`.
A scan's result loads whole tensors, without indices.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from registry.errors import WorkloadError
from registry.workload.scalar import expr, index
from registry.workload.scalar.dtypes import BITS, is_float, is_half, is_integer, limits
from registry.workload.scalar.expr import (
    BITWISE,
    COMPARISONS,
    TRANSCENDENTAL,
    UPDATES,
    Const,
    Expr,
    Load,
    Op,
)
from registry.workload.scalar.index import Extent, Index, Kind, Term, Var, as_index
from registry.workload.scalar.reducers import REDUCERS
from registry.workload.scans import MAX_STATES, scan_stage
from registry.workload.tensor import Tensor, check_stage, make_stage
from registry.workload.updates import update_stage
from registry.workload.validate import (
    MAX_INDEX_DEPTH,
    MAX_INDEX_TERMS,
    MAX_NODES,
    MAX_RANK,
    MAX_TENSORS,
    check_size,
    valid_dim_name,
    valid_dtype,
    valid_extent,
    valid_name,
    valid_shape,
)

# Apart from CANONICAL_VERSION: new hashes are computed from the definitions already stored.
VERSION = 1

_T = TypeVar("_T")

_FLOAT_ONLY = TRANSCENDENTAL | {"div", "sqrt", "floor", "round", "tf32"}
_LOGIC = {"and", "or", "not"}
_UNARY = (*TRANSCENDENTAL, "sqrt", "floor", "round", "tf32", "neg", "abs", "not", "cast", "bits")
_ARITY = {
    **dict.fromkeys(_UNARY, 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "mod", "max", "min", *BITWISE), 2),
    **dict.fromkeys((*COMPARISONS, "and", "or", "checked"), 2),
    "where": 3,
}
_OUTERMOST = {"state": 1, **dict.fromkeys(UPDATES, 3)}


def encode(
    inputs: Sequence[Tensor], stages: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, Any]:
    positions = {tensor: position for position, tensor in enumerate((*inputs, *stages))}
    return {
        "inputs": [
            {
                "name": tensor.name,
                "shape": [_encode_index(size, ()) for size in tensor.shape],
                "dtype": tensor.dtype,
                "constant": tensor.constant,
            }
            for tensor in inputs
        ],
        "stages": [_encode_stage(stage, positions) for stage in stages],
        "outputs": [positions[tensor] for tensor in outputs],
    }


def decode(data: Mapping[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the outputs."""
    inputs = [_decode_input(item) for item in _list(data.get("inputs"), "inputs", MAX_TENSORS)]
    tensors = list(inputs)
    for item in _list(data.get("stages"), "stages", MAX_TENSORS):
        tensors.append(_decode_stage(_typed(item, dict, "a stage"), tensors))
    outputs = _list(data.get("outputs"), "outputs", MAX_TENSORS)
    return inputs, [_pick(tensors, position, "tensor") for position in outputs]


def _encode_stage(stage: Tensor, tensors: Mapping[Tensor, int]) -> dict[str, Any]:
    axes = (*stage.axes, *stage.reduce_axes)
    nodes: list[list[Any]] = []
    positions: dict[Expr, int] = {}

    def visit(node: Expr) -> int:
        if node not in positions:
            if isinstance(node, Index):
                nodes.append(["index", _encode_index(node, axes)])
            elif isinstance(node, Const):
                value = node.value if math.isfinite(node.value) else repr(node.value)
                nodes.append(["const", node.dtype, value])
            elif isinstance(node, Load):
                nodes.append(["load", tensors[node.source], *map(visit, node.indices)])
            else:
                nodes.append([node.op, node.dtype, *map(visit, node.args)])
            positions[node] = len(nodes) - 1
        return positions[node]

    assert stage.body is not None
    visit(stage.body)
    pairs = [[a.name, _encode_index(e, ())] for a, e in zip(axes, stage.extents, strict=True)]
    return {
        "name": stage.name,
        "axes": pairs[: len(stage.axes)],
        "reduce_axes": pairs[len(stage.axes) :],
        "reducer": stage.reducer,
        "body": nodes,
    }


def _encode_index(value: Extent, axes: Sequence[Var]) -> Any:
    value = as_index(value)
    terms = [[scale, _encode_term(term, axes)] for term, scale in value.terms.items()]
    return [value.const, *terms] if terms else value.const


def _encode_term(term: Term, axes: Sequence[Var]) -> Any:
    if isinstance(term, Var):
        return term.name if term.kind == "dim" else axes.index(term)
    return [term.op, *(_encode_index(arg, axes) for arg in term.args)]


def _decode_input(item: Any) -> Tensor:
    _typed(item, dict, "an input")
    sizes = _list(item.get("shape"), "a shape", MAX_RANK)
    return Tensor(
        valid_name(item.get("name"), "an input"),
        valid_shape([_decode_index(size, ()) for size in sizes]),
        _decode_dtype(item.get("dtype")),
        _typed(item.get("constant"), bool, "an input's constant"),
    )


def _decode_stage(item: Mapping[str, Any], tensors: Sequence[Tensor]) -> Tensor:
    name = valid_name(item.get("name"), "a stage")
    axes = _decode_axes(item.get("axes"), "spatial")
    reduce_axes = _decode_axes(item.get("reduce_axes"), "reduce")
    reducer = item.get("reducer")
    items = _list(item.get("body"), "a body", MAX_NODES, least=1)
    if reducer == "scan" and not axes and len(reduce_axes) == 1:
        return scan_stage(name, reduce_axes[0], _decode_listed(items, tensors))
    is_update = reducer == "update" and not axes
    if not is_update and reducer not in (tuple(REDUCERS) if reduce_axes else (None,)):
        raise WorkloadError(f"stage '{name}' cannot have the reducer {reducer!r:.40}")
    outermost = UPDATES if is_update else () if reducer else ("state",)
    nodes: list[Expr] = []
    for position, node in enumerate(items, 1):
        arity = _ARITY | {x: _OUTERMOST[x] for x in outermost} if position == len(items) else _ARITY
        nodes.append(_decode_node(node, nodes, (*axes, *reduce_axes), tensors, arity))
    body = nodes[-1]
    check_size(body, name)
    if is_update:
        return update_stage(name, reduce_axes, body)
    if _is_checked(body) or (reducer and (body.dtype == "bool" or is_half(body.dtype))):
        raise WorkloadError(f"the result of stage '{name}' has the wrong type")
    return check_stage(make_stage(name, axes, body, reducer, reduce_axes))


def _decode_listed(items: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    reads = [_list(node, "a node of a scan", 2, least=2) for node in items[:-1]]
    kind, _, *listed = _list(items[-1], "a scan", 4 + 2 * MAX_STATES, least=2)
    if kind != "scan" or any(read[0] != "load" for read in reads):
        raise WorkloadError("the body of a scan's result must list whole tensors")
    return [_pick(tensors, _pick(reads, position, "node")[1], "tensor") for position in listed]


def _decode_axes(data: Any, kind: Kind) -> tuple[Var, ...]:
    pairs = [_list(pair, "an axis", 2, least=2) for pair in _list(data, "axes", MAX_RANK)]
    return tuple(
        Var(valid_name(name, "an axis"), valid_extent(_decode_index(extent, ())), kind)
        for name, extent in pairs
    )


def _decode_node(
    data: Any,
    nodes: Sequence[Expr],
    axes: Sequence[Var],
    tensors: Sequence[Tensor],
    arity: Mapping[str, int],
) -> Expr:
    kind, head, *rest = _list(data, "a node", 2 + MAX_RANK, least=2)
    if kind == "index" and not rest:
        return _decode_index(head, axes)
    if kind == "const" and len(rest) == 1:
        return _decode_const(_decode_dtype(head), rest[0])
    args = [_pick(nodes, position, "node") for position in rest]
    if kind == "load":
        source = _pick(tensors, head, "tensor")
        if len(args) != len(source.shape) or not all(map(_indexes, args, source.shape)):
            raise WorkloadError(f"a load has the wrong indices for '{source!r}'")
        return expr.load(source, tuple(args))
    dtype = _decode_dtype(head)
    if arity.get(_typed(kind, str, "an operation")) != len(args):
        raise WorkloadError(f"there is no operation {kind!r:.40} of {len(args)} arguments")
    types = [arg.dtype for arg in args]
    if not _well_typed(kind, types, dtype) or any(map(_is_checked, args)):
        raise WorkloadError(f"'{kind}' cannot give {dtype} from {', '.join(types)}")
    return expr.op(kind, *args, dtype=dtype)


def _well_typed(name: str, types: list[str], result: str) -> bool:
    if name == "where":
        return types == ["bool", result, result]
    if name in _OUTERMOST:
        return types[0] == result
    if name == "bits":
        return BITS.get(types[0]) == result
    if any(map(is_half, (*types, result))):
        return name == "cast" and "float32" in (*types, result)
    if name == "cast":
        return result != "bool"
    if name in COMPARISONS:
        return result == "bool" and types[0] == types[1] != "bool"
    if set(types) != {result}:
        return False
    if name == "checked":
        return result == "int64"
    if name in BITWISE:
        return is_integer(result)
    return is_float(result) if name in _FLOAT_ONLY else (result == "bool") == (name in _LOGIC)


def _is_checked(node: Expr) -> bool:
    return isinstance(node, Op) and node.op == "checked"


def _indexes(node: Expr, extent: Extent) -> bool:
    if isinstance(node, Op) and node.op == "checked":
        return node.args[1] == as_index(extent)
    return isinstance(node, Index)


def _decode_dtype(data: Any) -> str:
    return valid_dtype(_typed(data, str, "an element type"))


def _decode_const(dtype: str, value: Any) -> Expr:
    if is_float(dtype):
        if type(value) is float or value in ("inf", "-inf", "nan"):
            return expr.const(float(value), dtype)
        return expr.const(_integer(value), dtype)  # Some JSON writers turn 1.0 into 1.
    number = _typed(value, bool if dtype == "bool" else int, "a literal")
    if not limits(dtype)[0] <= number <= limits(dtype)[1]:
        raise WorkloadError(f"a literal does not fit in {dtype}")
    return expr.const(number, dtype)


def _decode_index(data: Any, axes: Sequence[Var], depth: int = 0) -> Index:
    if not isinstance(data, list):
        return as_index(_integer(data))
    if depth > MAX_INDEX_DEPTH:
        raise WorkloadError(f"an index is nested more than {MAX_INDEX_DEPTH} deep")
    constant, *terms = _list(data, "an index", 1 + MAX_INDEX_TERMS, least=1)
    total = as_index(_integer(constant))
    for pair in terms:
        scale, term = _list(pair, "a term", 2, least=2)
        part = _decode_term(term, axes, depth)
        total += part if _integer(scale) == 1 else part * scale
    return total


def _decode_term(data: Any, axes: Sequence[Var], depth: int) -> Index:
    if isinstance(data, str):
        return index.dim(valid_dim_name(data)).index
    if not isinstance(data, list):
        return _pick(axes, data, "axis").index
    name, *rest = _list(data, "a term", 1 + MAX_RANK, least=2)
    args = [_decode_index(arg, axes, depth + 1) for arg in rest]
    if name == "mul":  # Of single terms only: multiplying sums out has no bound on its cost.
        is_valid = all(arg.term is not None for arg in args)
    elif name == "broadcast":
        is_valid = len(args) == 1
    else:
        is_valid = name in ("div", "mod", "min", "max") and len(args) == 2
    if not is_valid:
        raise WorkloadError(f"an index has a malformed {name!r:.40} term")
    return index.apply(name, args)


def _typed(value: Any, kind: type[_T], what: str) -> _T:
    if type(value) is not kind:
        raise WorkloadError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _integer(value: Any) -> int:
    number = _typed(value, int, "a number")
    if not -(2**63) <= number < 2**63:
        raise WorkloadError("a number does not fit in 64 bits")
    return number


def _list(value: Any, what: str, most: int, least: int = 0) -> list[Any]:
    items = _typed(value, list, what)
    if not least <= len(items) <= most:
        raise WorkloadError(f"{what} must have {least} to {most} items, not {len(items)}")
    return items


def _pick(items: Sequence[_T], position: Any, what: str) -> _T:
    if type(position) is not int or not 0 <= position < len(items):
        raise WorkloadError(f"it refers to a {what} that is not defined before")
    return items[position]

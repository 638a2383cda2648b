"""Tensors, and how a function of axes becomes checked stages, one for each reduction in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from registry.errors import WorkloadError
from registry.workload.access import check_accesses
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_half, promote
from registry.workload.scalar.expr import (
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    const,
    load,
    loads,
    op,
    substitute,
)
from registry.workload.scalar.index import Extent, Index, Var, as_index, broadcast
from registry.workload.scalar.printing import format_expr
from registry.workload.scalar.value import Operand, Value, arithmetic, as_value, cast, settled
from registry.workload.tensor_base import TensorBase
from registry.workload.validate import check_domain, check_size, valid_name, valid_shape

_Method: TypeAlias = "Callable[[Tensor, Tensor | Index | float], Tensor]"


def _operators(name: str) -> tuple[_Method, _Method]:
    def apply(a: object, b: object) -> Tensor:
        return elementwise(lambda x, y: arithmetic(name, x, y), a, b, name=name)

    return apply, lambda self, other: apply(other, self)


class Tensor(TensorBase):
    """Built by `te` and `ops`, which check it; this constructor does not."""

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the operators below.
    __iter__ = None  # Python would otherwise iterate through __getitem__, without end.

    def __getitem__(self, key: Operand | tuple[Operand, ...]) -> Value:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) != len(self.shape):
            raise WorkloadError(f"{self!r} takes {len(self.shape)} indices, not {len(indices)}")
        return Value(load(self, tuple(map(self._index, indices, self.shape))))

    def _index(self, operand: Operand, extent: Extent) -> Expr:
        node = as_value(operand).expr
        if isinstance(node, Index):
            return node
        if is_float(node.dtype) or node.dtype == "bool":
            raise WorkloadError(
                f"the index '{format_expr(node)}' into {self!r} is {node.dtype}, not an integer; "
                "divide with // or use te.cast"
            )
        return op("checked", cast(node, "int64"), as_index(extent))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")

    def __neg__(self) -> Tensor:
        return elementwise(lambda x: -x, self, name="neg")


def make_stage(
    name: str,
    axes: tuple[Var, ...],
    body: Expr,
    reducer: str | None = None,
    reduce_axes: tuple[Var, ...] = (),
) -> Tensor:
    """A stage whose shape, type and constness follow from its axes and body. Not checked."""
    shape = tuple(axis.extent for axis in axes if axis.extent is not None)
    stage = Tensor(name, shape, body.dtype, False, axes, reduce_axes, reducer, body)
    if stage.is_sequential:
        stage = replace(stage, shape=stage.producers[0].shape)
    stage = replace(stage, constant=True) if _is_constant(stage) else stage
    _ = stage.states  # Known now, so that no later question goes down a long chain of stages.
    return stage


def _is_constant(stage: Tensor) -> bool:
    """Whether it can be computed once, ahead of the calls: not if it varies with a dimension."""
    if stage.is_sequential:  # It may start from a stage that reads nothing, such as zeros.
        inside = [*(step_of(stage) if stage.reducer == "scan" else ()), stage]
        outside = {source for each in inside for source in each.producers if not source.states}
        read = [x for x in outside if x.body is None or x.producers or x.dims]
    else:
        inside, read = [stage], list(stage.producers)
    fixed = bool(read) and all(x.constant for x in read) and not any(x.dims for x in inside)
    return fixed and not stage.states


def step_of(result: Tensor) -> list[Tensor]:
    """The states and the stages that a scan's result takes, producers first."""
    found: dict[Tensor, None] = {}
    stack = [(source, False) for source in reversed(result.producers)]
    while stack:
        stage, is_ready = stack.pop()
        if is_ready:
            found[stage] = None
        elif stage.states and stage not in found:
            stack += [(stage, True), *((x, False) for x in reversed(stage.producers))]
    return list(found)


@dataclass(frozen=True, eq=False)
class _Reduction:
    """Stands in for a stage, as the source of a load, until `define` knows the stage's axes."""

    name: str
    axes: tuple[Var, ...]
    body: Expr

    @property
    def dtype(self) -> str:
        return self.body.dtype


def reduction(reducer: str, operand: Operand, axis: Value | Sequence[Value]) -> Value:
    axes = tuple(map(_reduce_var, axis if isinstance(axis, list | tuple) else [axis]))
    if len(set(axes)) < len(axes):
        raise WorkloadError(f"te.{reducer} is given the same axis twice")
    body = settled(as_value(operand))
    check_size(body, reducer)
    if reducer == "sum" and ITEM_BYTES[body.dtype] < 4:
        body = _in_float32(body) if is_half(body.dtype) else _widened(body, {})
    if not axes:
        return Value(body)
    held = "uint8" if body.dtype == "bool" else "float32" if is_half(body.dtype) else body.dtype
    source = _Reduction(reducer, axes, cast(body, held))
    free = sorted(body.vars.difference(axes), key=lambda var: var.serial)
    return Value(cast(load(source, tuple(var.index for var in free)), body.dtype))


def define(
    shape: Sequence[Extent],
    function: Callable[..., Operand],
    name: str,
    axis_names: Sequence[str] | None = None,
) -> Tensor:
    """The stage whose element at some axes is `function(*axes)`."""
    valid_name(name, "a stage")
    sizes = valid_shape(shape)
    names = axis_names or [f"i{position}" for position in range(len(sizes))]
    axes = tuple(Var(*pair) for pair in zip(names, sizes, strict=True))
    body = settled(as_value(function(*(Value(axis.index, weak=True) for axis in axes))))
    check_size(body, name)
    if isinstance(body, Load) and isinstance(body.source, _Reduction):
        return _reduction_stage(name, axes, body.source, body.source.body)
    return check_stage(make_stage(name, axes, split_off(name, body)))


def copy_of(tensor: Tensor, name: str) -> Tensor:
    return define(tensor.shape, lambda *at: tensor[at], name)


def check_stage(stage: Tensor) -> Tensor:
    check_domain(stage)
    check_accesses(stage)
    return stage


def elementwise(function: Callable[..., Operand], *operands: object, name: str) -> Tensor:
    """Apply `function` to the elements of tensors and to numbers, broadcasting as NumPy does."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = broadcast_shape(name, *(tensor.shape for tensor in tensors))

    def element(x: object, axes: Sequence[Value]) -> Value:
        return x[stretched(x.shape, axes, shape)] if isinstance(x, Tensor) else as_value(x)

    return define(shape, lambda *axes: function(*(element(x, axes) for x in operands)), name)


def broadcast_shape(name: str, *shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    result: list[Extent] = []
    for position in range(-max(map(len, shapes), default=0), 0):
        sizes = dict.fromkeys(s[position] for s in shapes if len(s) >= -position)
        sizes.pop(1, None)
        if len(sizes) > 1:
            raise WorkloadError(
                f"{name}: the shapes {' and '.join(str(list(s)) for s in shapes)} do not "
                f"broadcast: axis {position} has sizes {' and '.join(map(str, sizes))}"
            )
        result.append(next(iter(sizes), 1))
    return tuple(result)


def stretched(
    shape: Sequence[Extent], axes: Sequence[Value], result: Sequence[Extent]
) -> tuple[Operand, ...]:
    """The indices into `shape` of the element that broadcasts to `axes` of `result`."""
    indices: list[Operand] = []
    for position in range(-len(shape), 0):
        axis = axes[position].expr
        assert isinstance(axis, Index)
        indices.append(axis if shape[position] == result[position] else broadcast(axis))
    return tuple(indices)


def _reduction_stage(name: str, axes: tuple[Var, ...], source: _Reduction, body: Expr) -> Tensor:
    return check_stage(make_stage(name, axes, split_off(name, body), source.name, source.axes))


def split_off(name: str, body: Expr) -> Expr:
    """Replace each reduction inside `body` with a load from a stage of its own."""
    done: dict[tuple[Expr, Expr], Expr] = {}

    def visit(node: Expr, guard: Expr) -> Expr:
        if not any(isinstance(found.source, _Reduction) for found in loads(node)):
            return node
        if (node, guard) not in done:
            done[node, guard] = rebuild(node, guard)
        return done[node, guard]

    def rebuild(node: Expr, guard: Expr) -> Expr:
        if isinstance(node, Load) and isinstance(node.source, _Reduction):
            return _own_stage(f"{name}_{node.source.name}", node.source, guard)
        if isinstance(node, Load):
            return load(node.source, tuple(visit(index, guard) for index in node.indices))
        assert isinstance(node, Op)
        if node.op != "where":
            return op(node.op, *(visit(arg, guard) for arg in node.args), dtype=node.dtype)
        condition = visit(node.args[0], guard)
        then = visit(node.args[1], op("and", guard, condition))
        otherwise = visit(node.args[2], op("and", guard, op("not", condition)))
        return op("where", condition, then, otherwise)

    return visit(body, TRUE)


def _own_stage(name: str, source: _Reduction, guard: Expr) -> Load:
    def build(body: Expr) -> Load:
        free = [var for var in body.vars.difference(source.axes) if var.kind != "dim"]
        free.sort(key=lambda var: (var.kind == "reduce", var.serial))
        axes = {var: Var(var.name, var.extent) for var in free}
        stage = _reduction_stage(name, tuple(free), source, body)
        assert stage.body is not None
        renamed = substitute(stage.body, {old: new.index for old, new in axes.items()})
        stage = make_stage(name, tuple(axes.values()), renamed, source.name, source.axes)
        return load(stage, tuple(var.index for var in free))

    # A `where` around the reduction moves into it only if its reads rely on that.
    checked = any(not isinstance(i, Index) for node in loads(source.body) for i in node.indices)
    if guard is TRUE or not checked:
        try:
            return build(source.body)
        except WorkloadError:
            if guard is TRUE:
                raise
    for axis in guard.vars.intersection(source.axes):
        raise WorkloadError(
            f"stage '{name}' reduces over '{axis}' under a condition on an outer '{axis}'; "
            "give the inner reduction a te.reduce_axis of its own"
        )
    return build(op("where", guard, source.body, cast(as_index(0), source.dtype)))


def _reduce_var(axis: object) -> Var:
    var = axis.expr.var if isinstance(axis, Value) and isinstance(axis.expr, Index) else None
    if var is None or var.kind != "reduce":
        raise WorkloadError(
            f"cannot reduce over '{axis}': make the axis with te.reduce_axis. "
            "To choose between two values, use te.maximum or te.minimum."
        )
    return var


def _widened(node: Expr, done: dict[Expr, Expr]) -> Expr:
    """A narrow integer as `int32`, with its products taken in `int32` too."""
    if node not in done:
        match node:
            case Const():
                done[node] = const(node.value, "int32")
            case Op("mul", (a, b)):
                done[node] = op("mul", _widened(a, done), _widened(b, done))
            case Op("where", (condition, a, b)):
                done[node] = op("where", condition, _widened(a, done), _widened(b, done))
            case Op("cast", (a,), to) if not is_float(a.dtype) and promote(a.dtype, to) == to:
                done[node] = _widened(a, done)
            case _:
                done[node] = cast(node, "int32")
    return done[node]


def _in_float32(node: Expr) -> Expr:
    """A 16-bit float as `float32`, with its products left unrounded."""
    match node:
        case Op("cast", (Op("mul", factors),)):
            # A product that was taken in float32 and then cast is to be rounded.
            narrow = [x.args[0] for x in factors if isinstance(x, Op) and x.op == "cast"]
            literals = sum(isinstance(x, Const) for x in factors)
            if narrow and sum(x.dtype == node.dtype for x in narrow) + literals == 2:
                wide = (_in_float32(x.args[0]) if isinstance(x, Op) else x for x in factors)
                return op("mul", *wide)
        case Op("where", (condition, a, b)):
            return op("where", condition, _in_float32(a), _in_float32(b))
    return cast(node, "float32")

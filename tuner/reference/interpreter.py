"""The result that kernels are checked against: a NumPy interpreter of workloads.

It never sees a schedule. Floats are computed in float64, and rounded only by a cast to 16 bits.
Integers are exact, and wrap in their own type.

A stage is evaluated block by block, so that temporaries stay small; every array has
one axis for each of the stage's, of length 1 where it does not vary.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  It gives NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from registry.errors import ArgumentError
from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import BITS, is_float, is_half, limits
from registry.workload.scalar.expr import (
    COMPARISONS,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    divisors,
    op,
    substitute,
    transform,
    walk,
)
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import simplify
from registry.workload.scalar.reducers import REDUCERS
from registry.workload.updates import Update
from tuner.reference.order import in_order

Array: TypeAlias = NDArray[Any]
Block: TypeAlias = Mapping[Var, range]
# From a block and a stage's factors to products, each given by its own factors.
Terms: TypeAlias = Callable[[Block, list[Expr]], list[list[Array]]]

# Elements in one temporary: few enough for the cache, or enough to keep BLAS busy.
_BLOCK = 2**16
_PRODUCT_BLOCK = 2**21
_MOST_AT_ENDS = 2**26  # Terms


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def tf32(x: Array) -> Array:
    single = np.asarray(x, np.float32)
    bits = (single.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(single), single, bits.view(np.float32)).astype(np.float64)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "round": np.rint,
    "tf32": tf32,
    "state": np.asarray,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
# These jump, so the digits that float64 has beyond float32 could change their result entirely.
_STEPS = frozenset({*COMPARISONS, "floor", "round", "floordiv", "mod"})


def evaluate(workload: Workload, inputs: Sequence[Array]) -> list[Array]:
    """The workload's outputs: float64 for floats, and their own type for the rest."""
    _check_inputs(workload, inputs)
    arrays = dict(zip(workload.inputs, map(np.asarray, inputs), strict=True))
    with np.errstate(all="ignore"):
        for stage in in_order(workload, arrays):
            arrays[stage] = stage_values(stage, arrays)
    return [arrays[tensor] for tensor in workload.outputs]


def nodes_of(workload: Workload) -> Iterator[Expr]:
    return walk(*(stage.body for stage in workload.stages if stage.body is not None))


def _check_inputs(workload: Workload, inputs: Sequence[Array]) -> None:
    if workload.dims:
        raise ArgumentError(f"bind the dimensions of '{workload.name}' before evaluating it")
    if len(inputs) != len(workload.inputs):
        raise ArgumentError(
            f"'{workload.name}' takes {len(workload.inputs)} inputs, not {len(inputs)}"
        )
    for tensor, array in zip(workload.inputs, map(np.asarray, inputs), strict=True):
        fits = is_float(array.dtype.name) if is_float(tensor.dtype) else array.dtype == tensor.dtype
        if array.shape != tensor.shape or not fits:
            raise ArgumentError(
                f"the input '{tensor!r}' is given as {array.dtype} of shape {list(array.shape)}"
            )


def stage_values(stage: Tensor, arrays: Mapping[Tensor, Array], ends: bool = False) -> Array:
    if stage.reducer == "update":
        return _updated(stage, arrays)

    def terms(block: Block, factors: list[Expr]) -> list[list[Array]]:
        return [list(map(Interpreter(block, arrays).value, factors))]

    return over_blocks(stage, stage.reducer, stage.dtype, terms, 0 if ends else None)


def _updated(stage: Tensor, arrays: Mapping[Tensor, Array]) -> Array:
    update = Update.of(stage.body)
    result = arrays[update.base]
    # A state that is only ever its own update is not copied at every step.
    if arrays.get(stage) is not result:
        result = np.array(result, _working(stage.dtype), order="C")
    for block in update_blocks(stage):
        interpreter = Interpreter(block, arrays)
        places, values = interpreter.changes(update, interpreter.value(update.value, update.when))
        if update.how == "set":
            result.reshape(-1)[places] = values  # The last of equal places wins.
        else:
            combine: Any = _FUNCTIONS[update.how]
            combine.at(result.reshape(-1), places, values)
    return result


def update_blocks(stage: Tensor) -> Iterator[Block]:
    whole = {axis: range(_extent(axis)) for axis in stage.reduce_axes}
    return _blocks(whole, [frozenset(whole)], _BLOCK) if 0 not in stage.extents else iter(())


def over_blocks(
    stage: Tensor, reducer: str | None, dtype: str, terms: Terms, middle: float | None = None
) -> Array:
    """Reduce, over the stage's axes, what `terms` makes of the factors of its body.

    With `middle`, a large reduction is computed only at both ends of its first axis, and the rest
    is filled with that.
    """
    shape = [as_index(size).const for size in stage.shape]
    start = REDUCERS[reducer].identity(dtype) if reducer else 0
    if 0 in stage.extents:
        return np.full(shape, start, _working(dtype))

    axes, body = _linearised(stage)
    spatial = [axis for axis in axes if axis.kind == "spatial"]
    reduced = tuple(range(len(spatial), len(axes)))
    result = np.full([_extent(axis) for axis in spatial], start, _working(dtype))
    factors = _factors(body) if reducer == "sum" else [body]
    if len(factors) > 1:
        groups, limit = [frozenset(spatial), *(f.vars for f in factors)], _PRODUCT_BLOCK
    else:
        groups, limit = [frozenset(axes)], _BLOCK
    regions = [whole := {axis: range(_extent(axis)) for axis in axes}]
    if middle is not None and stage.reducer and (cut := _cut(whole)):
        axis, kept = cut
        regions = [whole | {axis: whole[axis][:kept]}, whole | {axis: whole[axis][-kept:]}]
        np.moveaxis(result, spatial.index(axis), 0)[kept:-kept] = middle

    for block in (block for region in regions for block in _blocks(region, groups, limit)):
        lengths = [len(span) for span in block.values()]
        window: list[Any] = [slice(block[axis].start, block[axis].stop) for axis in spatial]
        part = result[*window, ...]
        for values in terms(block, factors):
            if reducer is None:
                part[...] = values[0]
            elif len(factors) > 1:
                total = _sum_of_products(values, lengths, len(spatial))
                part += total.astype(part.dtype, copy=False)
            else:
                combine: Any = _FUNCTIONS[REDUCERS[reducer].op]
                each = np.broadcast_to(values[0], lengths)
                combine(part, combine.reduce(each, axis=reduced, dtype=part.dtype), out=part)
    return result.reshape(shape)


@functools.lru_cache(maxsize=256)  # A scan asks at every step.
def _linearised(stage: Tensor) -> tuple[list[Var], Expr]:
    """Split each axis that is divided by a factor of its extent, as a grouped convolution's is.

    The loads are then strided views, and the groups separate matrix products.
    """
    assert stage.body is not None
    groups = divisors(stage.body)
    axes: list[Var] = []
    splits: dict[Var, Index] = {}
    for axis in (*stage.axes, *stage.reduce_axes):
        divisor = groups.get(axis, 0)
        if divisor > 0 and _extent(axis) % divisor == 0:
            axes += [Var(axis.name, n, axis.kind) for n in (_extent(axis) // divisor, divisor)]
            splits[axis] = axes[-2].index * divisor + axes[-1].index
        else:
            axes.append(axis)
    body = substitute(stage.body, splits)
    return axes, transform(body, lambda node: simplify(node) if isinstance(node, Index) else node)


def _factors(node: Expr, depth: int = 3) -> list[Expr]:
    if isinstance(node, Op) and node.op == "mul" and depth:
        return [factor for arg in node.args for factor in _factors(arg, depth - 1)]
    return [node]


def _cut(whole: Block) -> tuple[Var, int] | None:
    """The first axis that is long enough, and how much to keep at each of its ends."""
    share = _MOST_AT_ENDS / math.prod(map(len, whole.values()))
    axis = next((a for a in whole if a.kind == "spatial" and len(whole[a]) > 2), None)
    return (axis, max(int(share * len(whole[axis]) / 2), 1)) if axis and share < 1 / 2 else None


def _blocks(region: Block, groups: list[frozenset[Var]], limit: int) -> Iterator[Block]:
    """Cover it with blocks in which no group of axes spans more than `limit` points."""
    axes, steps = list(region), {axis: len(span) for axis, span in region.items()}
    for group in groups:
        members = [axis for axis in axes if axis in group]
        while math.prod(steps[axis] for axis in members) > limit:
            # Products want squarish blocks; a single pass wants long rows.
            divisible = [axis for axis in members if steps[axis] > 1]
            axis = max(divisible, key=steps.__getitem__) if len(groups) > 1 else divisible[0]
            steps[axis] = -(-steps[axis] // 2)
    for starts in itertools.product(*(region[axis][:: steps[axis]] for axis in axes)):
        yield {
            axis: range(start, min(start + steps[axis], region[axis].stop))
            for axis, start in zip(axes, starts, strict=True)
        }


def _sum_of_products(factors: list[Array], lengths: list[int], rank: int) -> Array:
    """Sum over the axes from `rank` on."""
    is_integer = factors[0].dtype.kind != "f"
    if is_integer:
        # BLAS has no integers, but float64 is exact while every sum stays below 2^53.
        largest = math.prod(max(-int(factor.min()), int(factor.max()), 1) for factor in factors)
        is_exact = largest * math.prod(lengths[rank:]) < 2**53
        factors = [factor.astype(np.float64 if is_exact else np.int64) for factor in factors]
    shape = np.broadcast_shapes(*(factor.shape for factor in factors))
    operands: list[Any] = []
    for factor in factors:
        operands += [factor.squeeze(), [a for a, length in enumerate(factor.shape) if length > 1]]
    total = np.einsum(*operands, [a for a in range(rank) if shape[a] > 1], optimize="greedy")
    total = np.reshape(total, shape[:rank]).astype(np.int64 if is_integer else np.float64)
    repeats = math.prod(lengths[rank:]) // math.prod(shape[rank:])
    return np.asarray(total * repeats)


class Interpreter:
    """The values of expressions over one block."""

    def __init__(self, block: Block, arrays: Mapping[Tensor, Array]) -> None:
        self.block = block
        self.arrays = arrays
        self.done: dict[tuple[Expr, Expr], Array] = {}

    def value(self, node: Expr, taken: Expr = TRUE) -> Array:
        """`taken` says where the enclosing `where`s use the value. Elsewhere it is arbitrary."""
        key = (node, taken if has_checks(node) else TRUE)
        if key not in self.done:
            if isinstance(node, Index):
                result = self._index(node)
            elif isinstance(node, Const):
                result = self._scalar(node.value, node.dtype)
            elif isinstance(node, Load):
                result = self.read(self.arrays[node.source], node, taken)
            else:
                result = self._op(node, taken)
            self.done[key] = np.asarray(result, _working(node.dtype))
        return self.done[key]

    def changes(self, update: Update, values: Array) -> tuple[Array, Array]:
        """The flat places that an update changes, in turn, and those of `values` that go there."""
        flat = self._scalar(0, "int64")
        for index, size in zip(update.target.indices, update.base.shape, strict=True):
            flat = flat * size + self.value(index, update.when)
        lengths = [len(span) for span in self.block.values()]
        taken, places, values = (
            np.broadcast_to(x, lengths) for x in (self.value(update.when), flat, values)
        )
        return places[taken], values[taken]

    def _scalar(self, value: float, dtype: str) -> Array:
        return np.full([1] * len(self.block), value, _working(dtype))

    def _index(self, index: Index) -> Array:
        total = self._scalar(index.const, "int64")
        for term, coefficient in index.terms.items():
            if isinstance(term, Var):
                span = self.block[term]
                shape = [-1 if axis is term else 1 for axis in self.block]
                values = np.arange(span.start, span.stop, dtype=np.int64).reshape(shape)
            else:
                function = _FUNCTIONS["floordiv" if term.op == "div" else term.op]
                values = functools.reduce(function, map(self.value, term.args))
            total = total + values * coefficient
        return total

    def read(self, source: Array, node: Load, taken: Expr) -> Array:
        """The elements of `source` at the load's indices."""
        if source.size == 0:  # Then a guard keeps the value from being used.
            return self._scalar(0, node.dtype)
        view = self._view(source, node.indices)
        if view is not None:
            return view
        # Positions are out of range only where a guard discards the value.
        positions = (
            np.clip(self.value(index, taken), 0, size - 1)
            for index, size in zip(node.indices, source.shape, strict=True)
        )
        return np.asarray(source[tuple(positions)])

    def _view(self, source: Array, indices: tuple[Expr, ...]) -> Array | None:
        """The load without a copy, if its indices are linear and in range all over the block."""
        first: list[Any] = []
        strides = dict.fromkeys(self.block, 0)
        for index, size, step in zip(indices, source.shape, source.strides, strict=True):
            if not isinstance(index, Index):
                return None
            start = index.const
            reach = []
            for term, coefficient in index.terms.items():
                if not isinstance(term, Var):
                    return None
                start += coefficient * self.block[term].start
                reach.append(coefficient * (len(self.block[term]) - 1))
                strides[term] += coefficient * step
            below, above = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
            if start + below < 0 or start + above >= size:
                return None
            first.append(slice(start, start + 1))
        shape = [len(span) if strides[axis] else 1 for axis, span in self.block.items()]
        return np.lib.stride_tricks.as_strided(
            source[*first, ...], shape, list(strides.values()), writeable=False
        )

    def _op(self, node: Op, taken: Expr) -> Array:
        if node.op == "where":
            condition, then, otherwise = node.args
            return np.where(
                self.value(condition, taken),
                self.value(then, op("and", taken, condition)),
                self.value(otherwise, op("and", taken, op("not", condition))),
            )
        args = [self.value(arg, taken) for arg in node.args]
        if node.op == "checked":
            return self._checked(args[0], args[1].item(), taken)
        if node.op == "bits":
            return args[0].astype(node.args[0].dtype).view(BITS[node.args[0].dtype])
        to_integer = node.op == "cast" and not is_float(node.dtype)
        if node.args[0].dtype == "float32" and (node.op in _STEPS or to_integer):
            args = [arg.astype(np.float32) for arg in args]
        if node.op == "cast":
            return _cast(args[0], node.dtype)
        result = np.asarray(_FUNCTIONS[node.op](*args))
        if node.op == "exp" and node.dtype == "float32":
            result[result > np.finfo(np.float32).max] = np.inf
        return result

    def _checked(self, index: Array, size: int, taken: Expr) -> Array:
        outside = (index < -size) | (index >= size)
        if outside.any() and (outside := outside & self.value(taken)).any():
            first = np.broadcast_to(index, outside.shape)[outside][0]
            raise ArgumentError(f"the index {first} is out of range for {size} elements")
        return np.where(index < 0, index + size, index)


@functools.lru_cache(maxsize=4096)
def has_checks(node: Expr) -> bool:
    return any(isinstance(part, Op) and part.op == "checked" for part in walk(node))


def _cast(values: Array, dtype: str) -> Array:
    if is_half(dtype):
        return values.astype(np.float32).astype(dtype)
    if is_float(dtype) or values.dtype.kind != "f":
        return values.astype(dtype)
    least, most = limits(dtype)
    values = np.nan_to_num(values.astype(np.float64), nan=0.0)
    too_large = values >= most  # Apart from the clip, since float64 cannot hold int64's largest.
    inside = np.where(too_large, 0.0, np.maximum(values, least)).astype(dtype)
    return np.where(too_large, np.array(most, dtype), inside)


def _working(dtype: str) -> str:
    return "float64" if is_float(dtype) else dtype


def _extent(axis: Var) -> int:
    assert isinstance(axis.extent, int)
    return axis.extent

"""How far a right kernel can be from the reference on given data, element by element.

Each operation adds its own rounding, and passes on its arguments' errors as far as it is sensitive
to them. So the bound is wide where the workload is ill-conditioned, and a few last digits
elsewhere. It is infinite where rounding could flip a decision or overflow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from ml_dtypes import finfo

from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import is_float, is_half, limits
from registry.workload.scalar.expr import (
    COMPARISONS,
    TRANSCENDENTAL,
    TRUE,
    Expr,
    Load,
    Op,
    op,
)
from registry.workload.scalar.index import as_index
from registry.workload.scalar.reducers import REDUCERS
from registry.workload.updates import Update
from tuner.reference.interpreter import (
    Array,
    Block,
    Interpreter,
    evaluate,
    has_checks,
    nodes_of,
    over_blocks,
    stage_values,
    tf32,
    update_blocks,
)
from tuner.reference.order import in_order

_EXACT = np.zeros(())
_NO_ROUNDING = frozenset({"neg", "abs", "max", "min", "floor", "round", "tf32", "state"})
_FUNCTION_ROUNDINGS = 5  # The kernels' own functions are within four.
_STEEPEST = 2 / math.sqrt(math.pi)  # The greatest slope of erf, and more than that of tanh.


def evaluate_with_bounds(
    workload: Workload, inputs: Sequence[Array], ends: bool = False
) -> tuple[list[Array], list[Array]]:
    """The outputs as `evaluate` gives them, and the error to allow in each element.

    With `ends`, large reductions are computed only in part, and what needs the rest has no bound.
    """
    ends &= not any(has_checks(stage.body) or stage.is_sequential for stage in workload.stages)
    arrays = dict(zip(workload.inputs, inputs, strict=True))
    errors: dict[Tensor, Array] = {}
    with np.errstate(all="ignore"):
        for stage in in_order(workload, arrays, errors):
            arrays[stage] = stage_values(stage, arrays, ends)
            if (error := _stage_errors(stage, arrays, errors, ends)).any():
                errors[stage] = error
            else:
                errors.pop(stage, None)  # That of a scan's step before
    outputs = [arrays[tensor] for tensor in workload.outputs]
    bounds = [errors.get(t, np.zeros(arrays[t].shape)) for t in workload.outputs]
    if ends and any(bound.size and bound.min() == np.inf for bound in bounds):
        return evaluate_with_bounds(workload, inputs)
    return outputs, bounds


def right_answers(
    workload: Workload, inputs: Sequence[Array], probe: bool = False
) -> tuple[list[Array], list[Array]]:
    """The outputs, and their bounds if those are needed. A `probe` looks for a loss of precision,
    which shows in any part of a result."""
    if probe or quantises(workload):
        return evaluate_with_bounds(workload, inputs, ends=probe)
    return list(evaluate(workload, inputs)), []


def is_step(node: Expr) -> bool:
    """Whether it rounds a computed float to fewer bits or to a whole number. A last digit can
    then move it by a whole step."""
    if not isinstance(node, Op) or not is_float(node.args[0].dtype):
        return False
    narrows = node.op == "cast" and (is_half(node.dtype) or not is_float(node.dtype))
    return (narrows or node.op in ("round", "floor", "tf32")) and _is_computed(node.args[0])


def quantises(workload: Workload) -> bool:
    """If so, only the bounds can tell a right result from a wrong one."""
    return any(is_step(node) and not is_half(node.dtype) for node in nodes_of(workload))


def _is_computed(node: Expr) -> bool:
    while isinstance(node, Load) and node.source.body is not None:
        if node.source.reducer:
            return True
        node = node.source.body
    if isinstance(node, Op) and node.op in ("where", "cast"):
        return any(map(_is_computed, node.args[node.op == "where" :]))
    return isinstance(node, Op)


def _stage_errors(
    stage: Tensor, arrays: Mapping[Tensor, Array], errors: Mapping[Tensor, Array], ends: bool
) -> Array:
    if stage.reducer == "update":
        return _update_errors(stage, arrays, errors)
    sums = stage.reducer == "sum" and is_float(stage.dtype)
    count = math.prod(as_index(axis.extent or 0).const for axis in stage.reduce_axes)

    def terms(block: Block, factors: list[Expr]) -> list[list[Array]]:
        """A product's error, as a sum of products in each of which one factor is off."""
        tracker = _Tracker(block, arrays, errors)
        off = [tracker.error(factor) for factor in factors]
        if stage.reducer != "sum":
            return [off]
        sizes = [np.abs(tracker.value(factor), dtype="float64") for factor in factors]
        if sums:
            off[0] = off[0] + sizes[0] * (_roundings(count) + len(sizes)) * _epsilon(stage.dtype)
        most = [_total(pair) for pair in zip(sizes, off, strict=True)]
        return [[*sizes[:n], e, *most[n + 1 :]] for n, e in enumerate(off) if e is not _EXACT]

    picks = stage.reducer is not None and REDUCERS[stage.reducer].picks
    reducer = "max" if picks else stage.reducer
    error = over_blocks(stage, reducer, "float64", terms, np.inf if ends else None)
    if sums:
        error += count * finfo(stage.dtype).smallest_subnormal
    return _settled(error, stage.dtype)


def _update_errors(
    stage: Tensor, arrays: Mapping[Tensor, Array], errors: Mapping[Tensor, Array]
) -> Array:
    """An element that is picked keeps the worst error of those it is picked from. One that is
    summed or multiplied into has no bound, and none has if a place might be another."""
    update = Update.of(stage.body)
    error = errors.get(update.base)
    if error is None or errors.get(stage) is not error:
        error = np.zeros(arrays[stage].shape) if error is None else error.copy()
    rounds = update.how in ("add", "mul") and is_float(stage.dtype)
    for block in update_blocks(stage):
        tracker = _Tracker(block, arrays, errors)
        moves = [tracker.error(index, update.when) for index in update.target.indices]
        if _total([tracker.error(update.when), *moves]).any():
            return np.full(error.shape, np.inf)
        own = np.array(np.inf) if rounds else tracker.error(update.value, update.when)
        np.maximum.at(error.reshape(-1), *tracker.changes(update, own))
    return error


def _roundings(terms: int) -> float:
    """In epsilons. A sum's errors mostly cancel, but small terms are all lost in one direction."""
    return min(terms, 4 + math.sqrt(min(terms, 1 << 15)) + min(terms, 4096) / 16)


def _epsilon(dtype: str) -> float:
    """Twice a rounding, since the reference rounds too."""
    return float(finfo(dtype).eps)


def _settled(error: Array, dtype: str) -> Array:
    """No bound is left once a value may overflow, or an integer may be another."""
    most = _epsilon(dtype) * float(finfo(dtype).max) / 4 if is_float(dtype) else 0
    return np.where(error <= most, np.maximum(error, 0), np.inf)


class _Tracker:
    """The errors of expressions over one block."""

    def __init__(
        self, block: Block, arrays: Mapping[Tensor, Array], errors: Mapping[Tensor, Array]
    ) -> None:
        self._interpreter, self._errors = Interpreter(block, arrays), errors
        self.value, self.changes = self._interpreter.value, self._interpreter.changes
        self._done: dict[tuple[Expr, Expr], Array] = {}

    def error(self, node: Expr, taken: Expr = TRUE) -> Array:
        key = (node, taken if has_checks(node) else TRUE)
        if key not in self._done:
            error = _EXACT
            if isinstance(node, Load):
                error = self._of_load(node, taken)
            elif isinstance(node, Op):
                error = self._of_operation(node, taken)
            self._done[key] = error
        return self._done[key]

    def _of_load(self, node: Load, taken: Expr) -> Array:
        parts = [self.error(index, taken) for index in node.indices]
        if node.source in self._errors:
            parts.append(self._interpreter.read(self._errors[node.source], node, taken))
        return _total(parts)

    def _of_operation(self, node: Op, taken: Expr) -> Array:
        if node.op == "where":
            test, then, otherwise = node.args
            sides = (
                self.error(then, op("and", taken, test)),
                self.error(otherwise, op("and", taken, op("not", test))),
            )
            exact = all(side is _EXACT for side in sides)
            chosen = _EXACT if exact else np.where(self.value(test, taken), *sides)
            return _total([self.error(test, taken), chosen])
        errors = [self.error(arg, taken) for arg in node.args]
        error = _total(errors)
        if error is not _EXACT and is_float(node.args[0].dtype):
            values = [self.value(arg, taken) for arg in node.args]
            error = _passed_on(node, self.value(node, taken), values, errors)
        if is_half(node.dtype) or is_half(node.args[0].dtype):
            return error  # The reference rounds to it in the same way.
        if is_float(node.dtype) and node.op not in _NO_ROUNDING:
            own = np.abs(self.value(node, taken)) * _epsilon(node.dtype)
            own += finfo(node.dtype).smallest_subnormal
            error = error + (own * _FUNCTION_ROUNDINGS if node.op in TRANSCENDENTAL else own)
        return error if error is _EXACT else _settled(error, node.dtype)


def _total(errors: Sequence[Array]) -> Array:
    return functools.reduce(np.add, [e for e in errors if e is not _EXACT] or [_EXACT])


def _passed_on(node: Op, result: Array, values: list[Array], errors: list[Array]) -> Array:
    """How far the errors of an operation's arguments can move its exact result."""
    a, b, da, db = values[0], values[-1], errors[0], errors[-1]
    moved: Array
    match node.op:
        case "add" | "sub":
            moved = da + db
        case "mul":
            moved = da * (np.abs(b) + db) + db * np.abs(a)
        case "div":
            moved = (da + db * np.abs(result)) / np.maximum(np.abs(b) - db, 0)
        case "exp":
            moved = result * np.expm1(da)
        case "log":
            moved = -np.log1p(-da / a)
        case "sqrt":
            moved = result - np.sqrt(a - da)
        case "tanh" | "erf" | "sin" | "cos":
            moved = da * _STEEPEST
        case "cast" if is_half(node.dtype):
            low, high = (x.astype(np.float32).astype(node.dtype) for x in (a - da, a + da))
            moved = np.where(da == 0, 0, high.astype(np.float64) - low.astype(np.float64))
            moved = np.where(np.isnan(moved), np.inf, moved)
        case "bits":
            moved = np.where(da == 0, 0, np.inf)
        case "tf32":
            moved = np.nan_to_num(np.where(da == 0, 0, tf32(a + da) - tf32(a - da)), nan=np.inf)
        case "floor" | "round" | "cast" if node.op != "cast" or not is_float(node.dtype):
            step = {"floor": np.floor, "round": np.rint, "cast": np.trunc}[node.op]
            least, most = limits(node.dtype)  # What saturates does not move.
            low, high = (np.clip(step(x), least, most) for x in (a - da, a + da))
            moved = np.where(low == high, 0, high - low if node.op != "cast" else np.inf)
        case "floordiv" | "mod":
            ratio = a / b
            reach = (da + db * np.abs(ratio)) / np.maximum(np.abs(b) - db, 0)
            steady = np.floor(ratio - reach) == np.floor(ratio + reach)
            moved = np.where(steady, (da + db * (np.abs(ratio) + 1)) * (node.op == "mod"), np.inf)
        case name if name in COMPARISONS:
            moved = np.where((np.abs(a - b) > da + db) | (da + db == 0), 0, np.inf)
        case _:
            moved = np.maximum(da, db)
    return moved

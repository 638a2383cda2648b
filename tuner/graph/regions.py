"""What `If` and `Loop` come to: their regions' stages, and the controls that run those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, as_extent, product
from registry.workload.scalar.value import Value
from registry.workload.validate import MAX_ELEMENTS
from tuner.graph import assume
from tuner.graph.assume import Assumptions
from tuner.graph.data import Data, as_view, dtype_of, expanded, size_array
from tuner.graph.exact import scalars
from tuner.graph.graph import If, Loop, Region
from tuner.graph.measured import at_least_zero, measured
from tuner.graph.operators.base import Typed
from tuner.graph.sizes import Shape, dims_in, least
from tuner.graph.tensors import Captured, copy_of, producers_first, storage
from tuner.graph.values import Parts
from tuner.graph.view import View
from tuner.serving.containers import PRESENT
from tuner.serving.controls import Assign, Choice, Inside, Measure, Repeat, Swap

# Defines a region's nodes under the current assumptions, from its inputs. It gives its outputs.
Enter: TypeAlias = Callable[[Region, Sequence[Parts]], list[Parts]]

IS_SET = " (is set)"  # The part of a value that some branch does not give


@dataclass(frozen=True)
class Write:
    """A control that only the graph has: by now, the stage has been computed into the buffer."""

    stage: Tensor
    buffer: Tensor


def read_by(control: Any) -> list[Tensor]:
    """What must be computed before it."""
    if isinstance(control, Choice | Repeat):
        roots = (x for routine in control.routines for each in routine for x in read_by(each))
        return [x.outer for x in producers_first(roots) if isinstance(x, Captured)]
    if isinstance(control, Write):
        return [control.stage]
    return [control.buffer] if isinstance(control, Measure) else []


def truth(condition: Data) -> Extent:
    """1 or 0. It is a late dimension unless the condition is a constant."""
    if product(condition.shape) != 1:
        raise ModelError(f"a condition has one element, not {list(condition.shape)}")
    (value,) = scalars(condition)
    return int(value != 0) if isinstance(value, int | float) else measured(te.cast(value, "bool"))


def branches(operator: If, condition: Data, enter: Enter, may_leave_unset: bool) -> list[Parts]:
    """Both branches write into the same buffers. Where their sizes differ, each sets a new one."""
    chosen, own = truth(condition), assume.current()
    outside, entered = own.scope.late, []
    for region in (operator.then, operator.otherwise):
        with _region() as inner:
            entered.append((inner, enter(region, [])))
    if may_leave_unset:
        _mark_unset(*(results for _, results in entered))
    forms = [{**a, **b} for a, b in zip(*(results for _, results in entered), strict=True)]
    sides = [(inner, _flattened(results, forms)) for inner, results in entered]
    inside, new = own.scope.late - outside, dict[tuple[Extent, ...], Extent]()

    def common(*sizes: Extent) -> Extent:
        if sizes[0] == sizes[1] and inside.isdisjoint(dims_in(sizes)):
            return sizes[0]
        return new.get(sizes) or new.setdefault(sizes, assume.new_dim())

    buffers = []
    for n, (x, y) in enumerate(zip(*(results for _, results in sides), strict=True)):
        a, b = _of_one_rank(x, y, f"its branches give its result {n} as")
        buffers.append(Tensor("", tuple(map(common, a, b)), dtype_of(x)))
    for side, (inner, results) in enumerate(sides):
        for x, buffer in zip(results, buffers, strict=True):
            _write(inner, x, buffer)
        inner.controls.append(Assign({str(size): sizes[side] for sizes, size in new.items()}))
    own.controls.append(Choice(chosen, tuple(tuple(inner.controls) for inner, _ in sides)))
    return _regrouped(map(View.of, buffers), forms)


def _mark_unset(then: list[Parts], otherwise: list[Parts]) -> None:
    """After `break`, `continue`, `return` or `raise`, a branch from TorchScript gives a scalar 0
    for each value that will not be read, whatever that value's rank."""
    for own, other in ((then, otherwise), (otherwise, then)):
        for n, (x, y) in enumerate(zip(own, other, strict=True)):
            if not x[""].ndim and y[""].ndim and _is_zero(x[""]):
                own[n] = {"": np.zeros((0,) * y[""].ndim, dtype_of(y[""])), IS_SET: np.array(False)}


def _is_zero(x: Data) -> bool:
    (value,) = scalars(x)
    return isinstance(value, int | float) and value == 0


def surely_set(value: Typed) -> Typed:
    """A call fails here if a branch has left it unset."""
    others = dict(value.parts)
    if (flag := others.pop(IS_SET, None)) is None:
        return value
    assume.at_most(1, truth(flag), "a tensor where a branch gave a scalar: a rank cannot change")
    return value._replace(parts=tuple(others.items()))


class _Turn(NamedTuple):
    """A loop's body, as it is defined for carried values in these `buffers`. `sizes` has what each
    of their changing dimensions is at the start, and what it becomes."""

    inner: Assumptions
    goes_on: Extent
    buffers: list[Tensor]
    carried: list[Data]
    pieces: list[Parts]
    sizes: dict[Extent, tuple[Extent, Extent]]


def loop(
    operator: Loop, trips: Data | None, starts: Data | None, initial: Sequence[Parts], enter: Enter
) -> list[Parts]:
    """Each carried value has two buffers, which trade places after each turn. The pieces of the
    other results are written one behind the other."""
    own, most = assume.current(), _most_turns(trips)
    begins, outside = 1 if starts is None else truth(starts), own.scope.late
    count = assume.new_dim("turn")
    turn = _settled(operator.body, count, initial, enter)
    inner, inside = turn.inner, own.scope.late - outside
    sizes = {**turn.sizes, count: (0, count + 1)}
    goes_on, turns = begins, as_extent(most * begins)
    if turn.goes_on != 1:
        sizes[goes_on := assume.new_dim()] = begins, turn.goes_on

    swaps = []
    for first, buffer, x in zip(
        _flattened(initial, initial), turn.buffers, turn.carried, strict=True
    ):
        own.controls.append(Write(copy_of(as_view(first).stored()), buffer))
        if not isinstance(x, View) or x != View.of(buffer):
            _write(inner, x, following := replace(buffer))
            swaps.append(Swap(buffer, following))

    wholes: list[Data] = []
    for x in _flattened(turn.pieces, turn.pieces):
        (rows, *shape), dtype = x.shape, dtype_of(x)
        is_regular = turn.goes_on == 1 and inside.isdisjoint(dims_in([rows]))
        filled = count * rows if is_regular else assume.new_dim()
        sizes |= {} if is_regular else {filled: (0, filled + rows)}
        length = as_extent(turns * rows) if is_regular else filled
        # So a sequence's table shows that all its tensors have one shape.
        if (
            rows == 1
            and not isinstance(x, View)
            and inside.isdisjoint(dims_in(x.flat if x.dtype == object else ()))
        ):
            wholes.append(expanded(x, [length, *shape]))
            continue
        offset = product([filled, *shape, ITEM_BYTES[dtype]])
        for axis, size in enumerate(shape):
            if not inside.isdisjoint(dims_in([size])):
                shape[axis] = kept = assume.new_dim()
                sizes[kept] = 0, size
                with assume.resuming(inner):
                    wish = f"a result of one shape at every turn, with {size} equal to {kept}"
                    assume.equal(as_extent((size - kept) * least(count, 1)), 0, wish)
        whole = Tensor("", (length, *shape), dtype)
        _write(inner, x, piece := Tensor("", x.shape, dtype))
        own.controls.append(Inside(piece, whole, offset))
        wholes.append(View.of(whole))

    before, after = (Assign({str(x): pair[n] for x, pair in sizes.items()}) for n in (0, 1))
    body = (*inner.controls, *swaps, after)
    own.controls += [before, Repeat(least(most - count, goes_on), (body,))]
    return _regrouped([*map(View.of, turn.buffers), *wholes], [*initial, *turn.pieces])


def _most_turns(trips: Data | None) -> Extent:
    """Exporters write a loop without a count as one with the largest integer."""
    (value,) = [MAX_ELEMENTS] if trips is None else scalars(trips)
    if isinstance(value, Value):
        return at_least_zero(te.minimum(te.cast(value, "int64"), MAX_ELEMENTS))
    return at_least_zero(min(value, MAX_ELEMENTS) if isinstance(value, int) else value)


def _settled(body: Region, count: Extent, forms: Sequence[Parts], enter: Enter) -> _Turn:
    """The body is defined again with a dimension for each size that it changes, until none does."""
    own, first = assume.current(), dict[Extent, Extent]()
    initial = _flattened(forms, forms)
    shapes = [list(x.shape) for x in initial]
    while True:
        buffers = [Tensor("", tuple(s), dtype_of(x)) for s, x in zip(shapes, initial, strict=True)]
        scope = own.scope
        with _region() as inner:
            given = [
                {"": size_array([count], ())},
                {"": np.array(True)},
                *_regrouped(map(View.of, buffers), forms),
            ]
            condition, *results = enter(body, given)
            goes_on = truth(condition[""])
        carried, pieces = _flattened(results[: len(forms)], forms), results[len(forms) :]
        after: dict[Extent, Extent] = {}
        changes: dict[tuple[Extent, Extent], list[tuple[int, int]]] = {}
        for n, (buffer, x) in enumerate(zip(buffers, carried, strict=True)):
            old, new = _of_one_rank(View.of(buffer), x, f"a turn takes and gives its value {n} as")
            shapes[n] = list(old)
            for axis, (size, then) in enumerate(zip(old, new, strict=True)):
                if after.setdefault(size, then if size in first else size) != then:
                    changes.setdefault((size, then), []).append((n, axis))
        if not changes and all(x.shape == tuple(s) for x, s in zip(buffers, shapes, strict=True)):
            sizes = {size: (first[size], then) for size, then in after.items() if size in first}
            return _Turn(inner, goes_on, buffers, carried, pieces, sizes)
        own.scope = scope
        for (size, _), places in changes.items():
            first[changing := assume.new_dim()] = first.get(size, size)
            for n, axis in places:
                shapes[n][axis] = changing


def _flattened(values: Sequence[Parts], forms: Sequence[Parts]) -> list[Data]:
    """Their tensors, as the `forms` have theirs. Any value may stand for an optional one."""
    found = []
    for value, form in zip(values, forms, strict=True):
        if not value.keys() <= form.keys() <= {*value, PRESENT, IS_SET}:
            raise ModelError("one value is a tensor here, and a sequence or an optional there")
        found += [value.get(suffix, np.array(True)) for suffix in form]
    return found


def _regrouped(tensors: Iterable[Data], forms: Sequence[Parts]) -> list[Parts]:
    each = iter(tensors)
    return [{suffix: next(each) for suffix in form} for form in forms]


def _of_one_rank(a: Data, b: Data, what: str) -> tuple[Shape, Shape]:
    """Their shapes. An empty vector stands for no rows of any shape, as it does in a join."""
    one, other = (
        (0, *y.shape[1:]) if x.shape == (0,) and y.ndim else x.shape for x, y in ((a, b), (b, a))
    )
    if len(one) != len(other) or dtype_of(a) != dtype_of(b):
        types = " and ".join(f"{dtype_of(x)}{list(x.shape)}" for x in (a, b))
        raise ModelError(f"{what} {types}: another rank or type is not supported")
    return one, other


@contextlib.contextmanager
def _region() -> Iterator[Assumptions]:
    """What is measured in it is not known afterwards, but its dimensions' names stay taken."""
    outer = assume.current()
    with assume.recording(outer.node, replace(outer.scope, is_region=True)) as inner:
        yield inner
    inner.controls += [Write(check, check) for check in inner.checks]
    outer.scope = replace(outer.scope, late=inner.scope.late)


def _write(region: Assumptions, x: Data, buffer: Tensor) -> None:
    """The layer that computes it writes there, unless that is no layer of this region alone."""
    stage = storage(stored := as_view(x).stored())
    is_taken = any(isinstance(each, Write) and each.stage is stage for each in region.controls)
    if is_taken or stage.body is None or stage.constant or stage.dtype != stored.dtype:
        stage = copy_of(stored)
    region.controls.append(Write(stage, buffer))

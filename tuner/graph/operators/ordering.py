"""The stages that put rows in order, in time n log n. Each step has work for vectors and threads.

Elements are compared by *keys*: one or more `int32` words, the most significant first. A *code* is
a word with a position below it, so codes differ, and their order is stable.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from registry.workload import Tensor, te
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_signed
from registry.workload.scalar.index import Extent, as_extent, ceil_div, maximum, minimum
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, Value
from registry.workload.scans import zeros
from tuner.graph import assume
from tuner.graph.sizes import least
from tuner.graph.view import View, compute

_RUN_BITS = 5
_RUN = 1 << _RUN_BITS  # Elements that are ranked by counting, and that one lane merges in a pass
_SMALL_GROUP = 4
_DYNAMIC_LEVELS = 3  # Of small groups, where no size says when to stop. Each compiles a sort.
_LAST_WORD, _LAST_CODE = 2**31 - 1, 2**63 - 1


def words_of(x: View, descending: bool = False) -> View:
    """The keys of a matrix, as [words, rows, columns]. NaN is the largest, and both zeros equal."""
    x = x.in_memory().readable()
    is_wide = ITEM_BYTES[x.dtype] == 8

    def element(at: list[Value]) -> Value:
        key = ~_key(x[at[1:]]) if descending else _key(x[at[1:]])
        return te.cast(te.where(at[0] == 0, key >> 32, key ^ 2**31), "int32") if is_wide else key

    return compute([1 + is_wide, *x.shape], element, "keys")


def _key(x: Value) -> Value:
    """A signed integer that is ordered as `x` is."""
    dtype, width = ("int64", 64) if ITEM_BYTES[x.dtype] == 8 else ("int32", 32)
    largest = (1 << width - 1) - 1
    if is_float(x.dtype):
        bits = te.bits(x)
        size = bits & largest
        return te.where(x != x, largest, te.where(bits < 0, -size, size))
    fills = not is_signed(x.dtype) and 8 * ITEM_BYTES[x.dtype] == width
    return te.cast(x, dtype) ^ (-largest - 1) if fills else te.cast(x, dtype)


def first_in_order(words: View, count: Extent) -> View:
    """For each row, the positions of its `count` least keys, in order."""
    depth, _, size = words.shape
    assume.at_most(size, _LAST_WORD)
    if depth != 1:
        order = View.of(_by_words(words.in_memory().tensor()))
    else:
        order = _by_groups(words, count)
    return order.slice(1, 0, count)


def _group_size(size: Extent, count: Extent, level: int) -> int:
    """1 if groups gain little. Large ones leave about as many groups to sort as candidates. Small
    ones leave fewer of both, but are narrowed down again, which pays only for a long sort."""
    if not (isinstance(size, int) and isinstance(count, int)):
        if count == size or level == _DYNAMIC_LEVELS:
            return 1
        most = bounds(count)[1]
        return 64 if most <= 64 else _SMALL_GROUP if 8 * _RUN <= most < _LAST_WORD else 16
    if not count or size < max(8 * count, 2 * _RUN + 1):
        return 1
    return _SMALL_GROUP if count >= 8 * _RUN else 1 << round(math.log2(size / count) / 2)


def _by_groups(words: View, count: Extent, level: int = 0) -> View:
    """The least keys lie in the groups of neighbours whose own least keys come first."""
    _, rows, size = words.shape
    if (group := _group_size(size, count, level)) == 1:
        return _whole(words)
    k = te.reduce_axis(group)
    groups, words = as_extent(ceil_div(size, group)), words.in_memory()

    def key(r: Value, i: Value) -> Value:
        return te.where(i < size, words[[0, r, i]], _LAST_WORD)

    leaders = compute(
        [1, rows, groups], lambda at: te.min(key(at[1], at[2] * group + k), k), "least"
    )
    taken = least(count, groups)
    order = _by_groups(leaders, taken, level + 1) if group == _SMALL_GROUP else _whole(leaders)
    chosen = order.slice(1, 0, taken)

    def candidate(r: Value, i: Value) -> Value:
        position = chosen[[r, i // group]] * group + i % group
        return _code(key(r, position), position)

    return _by_codes(rows, taken * group, candidate)


def _whole(words: View) -> View:
    _, rows, size = words.shape
    return _by_codes(rows, size, lambda r, i: _code(words[[0, r, i]], i))


def _by_codes(rows: Extent, size: Extent, code: Callable[[Value, Value], Value]) -> View:
    """The sort has a kernel to itself, which then serves every sort of its size."""
    codes = compute([rows, size], lambda at: code(*at), "codes").in_memory().tensor()
    runs = _sorted(rows, size, lambda r, i: codes[r, i])
    return compute([rows, size], lambda at: _position(runs[*at]), "order").in_memory()


def _by_words(words: Tensor) -> Tensor:
    """By each word in turn, from the least significant."""
    depth, rows, size = words.shape

    def refined(word: Value, order: Tensor) -> Tensor:
        runs = _sorted(rows, size, lambda r, i: _code(words[word, r, order[r, i]], i))
        return te.compute((rows, size), lambda r, i: order[r, _position(runs[r, i])], "order")

    given = te.compute((rows, size), lambda r, i: i, "positions")
    return te.fold(depth, refined, given, reverse=True, name="words")


def _code(word: Value, position: Value) -> Value:
    return te.cast(word, "int64") << 32 | position


def _position(code: Value) -> Value:
    return code & 0xFFFFFFFF


def _sorted(rows: Extent, size: Extent, code: Callable[[Value, Value], Value]) -> Tensor:
    """The codes in order, and after them some that are larger. Short runs are ranked by counting,
    and then merged in pairs."""
    run = max(size, 1) if isinstance(size, int) and size <= 2 * _RUN else _RUN
    count, k = as_extent(ceil_div(size, run)), te.reduce_axis(run)
    shape = (rows, count, run)

    def padded(r: Value, c: Value, i: Value) -> Value:
        return te.where(c * run + i < size, code(r, c * run + i), _LAST_CODE - 1 - i)

    codes = te.compute(shape, padded, "runs")
    ranks = te.compute(
        shape, lambda r, c, i: te.sum(te.cast(codes[r, c, k] < codes[r, c, i], "int64"), k), "ranks"
    )
    ranked = te.update(
        zeros(shape, "int64"), shape, lambda r, c, i: ((r, c, ranks[r, c, i]), codes[r, c, i])
    )
    runs = te.compute((rows, count * run), lambda r, i: ranked[r, i // run, i % run], "ranked")
    if (passes := _bit_length(count - 1)) == 0:
        return runs
    return te.fold(passes, lambda p, old: _merged(old, p, count, passes), runs, name="passes")


def _bit_length(n: Extent) -> Extent:
    """Of a number of runs."""
    bits = (minimum(maximum(n, 0) // (1 << bit), 1) for bit in range(31 - _RUN_BITS))
    return as_extent(sum(bits))


def _merged(runs: Tensor, level: Value, count: Extent, levels: Extent) -> Tensor:
    """Runs of `_RUN << level`, merged in pairs. Each `_RUN` of the result is merged by itself,
    from the place in the first run that a binary search finds for it."""
    size, shape = runs.shape[1], (runs.shape[0], count)

    def start(c: Value) -> Value:
        return c >> level + 1 << level + 1 + _RUN_BITS

    def end(c: Value, which: int) -> Value:
        return te.minimum(start(c) + (which * _RUN << level), size)

    def second(c: Value, first: Value, taken: Operand = 0) -> Value:
        """The place in the second run that goes with one in the first."""
        return end(c, 1) + c * _RUN + taken - first

    def head(r: Value, place: Value, beyond: Value) -> Value:
        code = runs[r, te.minimum(place, size - 1)]
        return te.maximum(code, te.where(place < beyond, -_LAST_CODE - 1, _LAST_CODE))

    def narrowed(bit: Value, found: Tensor) -> Tensor:
        def element(r: Value, c: Value) -> Value:
            trial = te.minimum(found[r, c] + (1 << bit), te.minimum(end(c, 1), c * _RUN))
            fits = runs[r, trial - 1] <= head(r, second(c, trial), end(c, 2))
            return te.where(fits, trial, found[r, c])

        return te.compute(shape, element, "search")

    def take(t: Value, first: Tensor, merged: Tensor) -> tuple[Tensor, Tensor]:
        a = te.compute(shape, lambda r, c: head(r, first[r, c], end(c, 1)), "first")
        b = te.compute(shape, lambda r, c: head(r, second(c, first[r, c], t), end(c, 2)), "second")
        return (
            te.compute(shape, lambda r, c: first[r, c] + (a[r, c] <= b[r, c]), "advance"),
            te.update(merged, shape, lambda r, c: ((t, r, c), te.minimum(a[r, c], b[r, c]))),
        )

    starts = te.compute(shape, lambda r, c: start(c), "starts")
    found = te.fold(levels + _RUN_BITS, narrowed, starts, reverse=True, name="search")
    _, merged = te.fold(_RUN, take, (found, zeros((_RUN, *shape), "int64")), name="merge")
    return te.compute(runs.shape, lambda r, i: merged[i % _RUN, r, i // _RUN], "merged")

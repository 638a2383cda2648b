"""What surrounds attention in a decoder: heads, caches, positions and masks.

In heads, a value is [batch, heads, length, depth].
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from registry.errors import ModelError
from registry.workload import ops, te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.data import Data, as_view, size_array
from tuner.graph.operators import checks, indexing, reductions
from tuner.graph.operators.base import Numbers, Operator, Typed
from tuner.graph.operators.narrow.scaling import as_stored
from tuner.graph.operators.scatters import updated
from tuner.graph.pointwise import cast, pointwise
from tuner.graph.quantized import Held, Quantized, quantize, shape_of
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute

SWAP = [0, 2, 1, 3]


class SplitHeads(Operator):
    """A value that is in heads already stays."""

    heads: int | None
    picks = True

    def define(self, x: View) -> View:
        if x.ndim == 4:
            return x
        if not self.heads:
            raise ModelError("it lacks the number of its heads")
        return x.reshape([*x.shape[:2], self.heads, x.shape[2] // self.heads]).transpose(SWAP)


class MergeHeads(Operator):
    """Unless a second operand, which it is to be like, is in heads."""

    picks = True

    def define(self, x: View, like: Held | None = None) -> View:
        batch, heads, length, depth = x.shape
        stays = like is not None and len(shape_of(like)) == 4
        return x if stays else x.transpose(SWAP).reshape([batch, length, heads * depth])


class AddBiases(Operator):
    """One bias for queries, keys and values in turn. Those that are in heads have had theirs."""

    heads: int

    def define(self, q: View, k: View, v: View, bias: View) -> list[View]:
        start: Extent = 0
        results = []
        for x in (q, k, v):
            width = x.shape[-1] * (self.heads if x.ndim == 4 else 1)
            own, start = bias.slice(bias.ndim - 1, start, width), start + width
            results.append(x if x.ndim == 4 else pointwise(operator.add, x, own, name="add"))
        return results


class Append(Operator):
    """New keys or values after those of a cache, in its type. With a `scale`, for the tensor or
    for each channel, that is `int8`, and a second result has the values that it stands for.

    With `starts`, each row's go where its own keys end, over its padding."""

    by_channel: bool = False
    picks, typed_by = True, (0, 1)

    def define(
        self, past: Typed, new: View, scale: View | None = None, starts: View | None = None
    ) -> list[Held]:
        if not (is_float(past.dtype) if scale is None else past.dtype == "int8"):
            given = "without" if scale is None else "with"
            raise ModelError(f"a cache of {past.dtype} {given} scales is not supported")
        stored = as_view(as_stored(past.held))
        if scale is None:
            return [_appended(stored, cast(new, stored.dtype), starts)]
        scale = scale.reshape([1, new.shape[1], 1, new.shape[3]] if self.by_channel else [])
        whole = _appended(stored, as_view(quantize(new, Quantized(new, scale), "int8")), starts)
        return [whole, Quantized(whole, scale)]


def _appended(past: View, new: View, starts: View | None) -> View:
    """It is joined first in any case, so that a session can do both in place."""
    whole = as_view(indexing.concat([past, new], 2))
    if starts is None or 0 in (past.shape[2], new.shape[2]) or past.shape[0] == 1:
        return whole
    firsts = starts.simple()
    return updated(whole.in_memory(), new, lambda at: [*at[:2], firsts[at[:1]] + at[2], at[3]])


class RowStarts(Operator):
    """Where each row's new keys go, from the position of its last and the `total` of the longest.
    As in ONNX Runtime, a first call starts at 0, and rows may later differ only for one token."""

    may_differ: bool
    typed_by = (None,)

    def define(self, lasts: View, total: View, q: Held, earlier: Numbers) -> View:
        (batch, _, length, _), (past,) = shape_of(q), earlier
        given, longest = lasts.reshape([batch]).simple(), total.reshape([]).simple()

        def start(at: list[Value]) -> Value:
            own = te.cast(given[at], "int64") + 1 - length
            is_short = (as_value(length) == 1) & (own >= 0) & (own < past) & self.may_differ
            # A cache that is longer than the longest row would not grow, but be overwritten.
            fits = (own == past) | (is_short & (longest[[]] == past + length))
            return te.where(as_value(past) == 0, 0, te.where(fits, own, -1))

        starts = compute([batch], start, "starts").in_memory()
        message = (
            f"in {assume.current().node!r}, the rows' lengths do not fit the cache: after the "
            "first call the longest fills it, and they differ only for one token without a window"
        )
        checks.require_all(message, lambda own: own >= 0, starts)
        return starts


class KeysBefore(Operator):
    """How many keys come before the first query. A layer on another's cache brings none."""

    typed_by = (None,)

    def define(self, q: Held, k: Held, past: Held | None = None) -> Data:
        length, new = shape_of(q)[2], shape_of(k)[2]
        if new != 0:
            assume.same(length, new, "the lengths of its queries and keys")
        assume.at_most(0, count := new + (0 if past is None else shape_of(past)[2]) - length)
        return size_array([count])


class Positions(Operator):
    """Those of each query, from its row's start on, unless they are `given`."""

    typed_by = (None,)

    def define(self, x: Held, starts: View, earlier: Numbers, given: View | None = None) -> View:
        (batch, _, length, _), (past,), firsts = shape_of(x), earlier, starts.simple()
        if given is None or length == 0:
            return compute([batch, length], lambda at: firsts[at[:1]] + at[1], "positions")
        own = given.simple().expand([batch, length])

        # A first call counts on from the first position alone.
        def position(at: list[Value]) -> Value:
            return te.where(as_value(past) == 0, own[[0, 0]] + at[1], own[at])

        return compute([batch, length], position, "positions")


class Rotary(Operator):
    """Rotary position embeddings. `rotated` of the depth turns: 0 is all, and None what the tables
    cover. Without `heads`, the tables tell them. With `counts_on`, one position is the first."""

    rotated: int | None
    interleaved: bool
    heads: int | None = None
    counts_on: bool = False

    def define(self, x: View, cos: View, sin: View, positions: View | None = None) -> View:
        heads = self.heads or (x.ndim != 4 and fixed([x.shape[-1] // (2 * cos.shape[-1])])[0])
        split = SplitHeads(heads).define(x)
        if split.shape[2] == 0:
            return x
        rotated = 2 * fixed(cos.shape[-1:])[0] if self.rotated is None else self.rotated
        if positions and self.counts_on and positions.shape in ((), (1,)):
            first = positions.reshape([])[[]]
            positions = compute([1, split.shape[2]], lambda at: first + at[1], "positions")
        if positions:
            cos, sin = (View.of(ops.take(t.tensor(), positions.tensor(), 0)) for t in (cos, sin))
        turned = self._turned(split.transpose(SWAP).simple(), cos, sin, rotated)
        return MergeHeads().define(turned.transpose(SWAP), x)

    def _turned(self, x: View, cos: View, sin: View, rotated: int) -> View:
        (depth,) = fixed(x.shape[3:])
        half = (rotated or depth) // 2
        cos, sin = (t.simple().expand([*x.shape[:2], half]) for t in (cos, sin))

        def element(at: list[Value]) -> Value:
            *row, i = at
            j = te.minimum(i, 2 * half - 1) if 2 * half < depth else i
            if self.interleaved:
                pair, side = j // 2, j % 2
                other = pair * 2 + 1 - side
            else:
                pair, side, other = j % half, j // half, (j + half) % (2 * half)
            across = x[[*row, other]] * sin[[*row[:2], pair]]
            turned = x[at] * cos[[*row[:2], pair]] + te.where(side == 0, -across, across)
            return te.where(i < 2 * half, turned, x[at]) if 2 * half < depth else turned

        return compute(x.shape, element, "rotary", x.order)


class PadMask(Operator):
    """The mask, hiding the keys beyond its end. One column stands for all if it `broadcasts`."""

    broadcasts: bool

    def define(self, mask: View, k: Held) -> View:
        # A dynamic length is taken to be that of the keys, until a call shows otherwise.
        keys = shape_of(k)[2]
        width = mask.shape[-1] if mask.ndim else keys
        if not isinstance(width, int) or width == keys or (width == 1 and self.broadcasts):
            return mask
        assume.at_most(width, keys)
        pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - width)]
        hidden = False if mask.dtype == "bool" else -math.inf
        return indexing.padded(mask.simple(), pads, hidden, mask.order)


class KeyMask(Operator):
    """What to add to the scores, from each row's length or from zeros where keys are padding."""

    hidden: float
    typed_by = (None,)

    def define(self, mask: View, k: Held) -> View:
        given, (batch, _, keys, _) = mask.simple(), shape_of(k)
        if given.shape == (batch,):
            shown = compute([batch, keys], lambda at: at[1] < given[at[:1]], "shown")
        elif given.ndim in (2, 3):
            shown = pointwise(lambda on: on > 0, given, name="shown")
        else:
            raise ModelError(f"a mask of shape {list(given.shape)} is not supported")
        zero = te.cast(0, "float32")
        added = pointwise(lambda on: te.where(on, zero, self.hidden), shown, name="mask")
        return added.reshape([added.shape[0], *[1] * (4 - added.ndim), *added.shape[1:]])


class LengthMask(Operator):
    """What to add to the scores, so that the keys after each row's last are hidden."""

    typed_by = (None,)

    def define(self, given: View, k: Held) -> View:
        batch, _, keys, _ = shape_of(k)
        lasts = given.reshape([batch]).simple()
        return _mask([batch, 1, 1, keys], lambda at: at[3] <= lasts[at[:1]])


class BandMask(Operator):
    """What to add to the scores, so that a query sees at most so many keys `before` and `after`
    its own place. The queries follow some `earlier` keys, or end at each row's number of keys."""

    before: int | None
    after: int | None
    typed_by = (None,)

    def define(
        self, q: Held, k: Held, earlier: Numbers | None = None, counts: View | None = None
    ) -> View:
        (batch, _, length, _), (past,) = shape_of(q), earlier or [0]
        ends = counts and counts.reshape([batch]).simple()

        def is_seen(at: list[Value]) -> Value:
            ahead = at[3] - at[2] - (ends[at[:1]] - length if ends else past)
            seen = at[3] < ends[at[:1]] if ends else as_value(True)
            seen = seen if self.after is None else seen & (ahead <= self.after)
            return seen if self.before is None else seen & (ahead >= -self.before)

        return _mask([batch if ends else 1, 1, length, shape_of(k)[2]], is_seen)


class BothMasks(Operator):
    """A mask of booleans or of numbers, and one of numbers, as one."""

    typed_by = (None,)

    def define(self, first: View, second: View) -> View:
        def both(own: Value, added: Value) -> Value:
            return te.where(own, added, -math.inf) if first.dtype == "bool" else own + added

        return pointwise(both, first, second, name="mask")


def _mask(shape: Sequence[Extent], is_seen: Callable[[list[Value]], Value]) -> View:
    zero = te.cast(0, "float32")
    return compute(shape, lambda at: te.where(is_seen(at), zero, -math.inf), "mask")


class CountOnes(Operator):
    """The length of each row, from its mask. Unless that is `given`, it counts none."""

    given: bool
    typed_by = (None,)

    def define(self, mask: View) -> View:
        ones = pointwise(lambda on: te.cast((on == 1) & self.given, "int32"), mask, name="cast")
        return reductions.total(ones, [1]).reshape(mask.shape[:1])

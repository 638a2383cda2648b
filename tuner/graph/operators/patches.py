"""Operators on the patches that a window covers, other than plain convolutions and pools."""

from __future__ import annotations

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.index import as_extent, product
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.data import Data, sized
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.operators.indexing import check_indices
from tuner.graph.operators.sampling import GridSample
from tuner.graph.operators.scatters import updated
from tuner.graph.operators.windows import Sliding, channels_last, fitted, plus_bias, positions
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute


class SumOfPatches(Operator):
    """An image of `sizes` from its patches, [batch, channels × taps, places]."""

    window: Sliding

    def define(self, x: View, sizes: Numbers, kernel: Numbers) -> View:
        shape = (x.shape[0], x.shape[1] // product(kernel), *sizes)
        windows = list(map(fitted, self.window.over(shape, fixed(kernel)), sizes))
        counts = [positions(w, size)[0] for w, size in zip(windows, sizes, strict=True)]
        assume.equal(x.shape[2], product(counts))
        x = x.slice(2, 0, product(counts)).reshape([*shape[:2], *kernel, *counts]).simple()
        taps = [te.reduce_axis(n, f"r{axis}") for axis, n in enumerate(kernel)]

        def element(at: list[Value]) -> Value:
            inside, places = as_value(True), []
            for i, r, w, count in zip(at[2:], taps, windows, counts, strict=True):
                start = i + w.before - r * w.dilation
                inside &= (start >= 0) & (start < count * w.stride) & (start % w.stride == 0)
                places.append(start // w.stride)
            term = te.where(inside, x[[*at[:2], *taps, *places]], te.cast(0, x.dtype))
            return te.cast(te.sum(term, taps), x.dtype)

        return compute(shape, element, "patches")


class Unpool(Operator):
    """Zeros, but for each element of `x` at its place in all of the result."""

    window: Sliding

    def define(self, x: View, places: View, shape: Numbers | None = None) -> View:
        pairs = zip(
            self.window.as_given(x.shape, self.window.kernel or ()), x.shape[2:], strict=True
        )
        sizes = (as_extent((n - 1) * w.stride + w.span - w.before - w.after) for w, n in pairs)
        shape, places = shape or [*x.shape[:2], *sizes], places.expand(x.shape).readable()
        check_indices(places, product(shape), "not negative")
        zeros = compute([product(shape)], lambda _: te.cast(0, x.dtype), "zeros")
        return updated(zeros, x, lambda at: [places[at]]).reshape(shape)


class DeformableConv(Operator):
    """Each tap reads at an offset, between the elements, and is then multiplied by the `mask`.

    The channels of the offsets count through `offset_groups`, the taps and the axes.
    """

    window: Sliding
    groups: int = 1
    offset_groups: int = 1

    def define(
        self, x: View, w: View, offsets: View, bias: Data | None = None, mask: View | None = None
    ) -> View:
        outputs, depth, *kernel = fixed(w.shape)
        channels, rank = depth * self.groups, len(kernel)
        if channels % self.offset_groups or outputs % self.groups:
            raise ModelError("its channels do not split into its groups")
        x, w = sized(x, 1, channels), w.simple()
        assume.same(channels, x.shape[1], "the numbers of channels")
        windows = self.window.over(x.shape, kernel)
        batch, _, *counts = offsets.shape
        assume.same(x.shape[0], batch, "the batch sizes")
        for window, size, count in zip(windows, x.shape[2:], counts, strict=True):
            assume.equal(positions(window, size)[0], count)
        offsets = offsets.reshape([batch, self.offset_groups, *kernel, rank, *counts]).simple()
        mask = mask and mask.reshape([batch, self.offset_groups, *kernel, *counts]).simple()
        source, share = x.transpose(channels_last(x)).tensor(), channels // self.offset_groups

        def sample(at: list[Value]) -> Value:
            n, place, tap, (group, c) = at[0], at[1 : 1 + rank], at[1 + rank : -2], at[-2:]
            between = [
                offsets[[n, group, *tap, axis, *place]] + (i * v.stride + r * v.dilation - v.before)
                for axis, (i, r, v) in enumerate(zip(place, tap, windows, strict=True))
            ]
            value = GridSample(False, True, False).read(source, n, between, group * share + c)
            return value * mask[[n, group, *tap, *place]] if mask else value

        patches = compute([batch, *counts, *kernel, self.offset_groups, share], sample, "resize")
        patches = patches.reshape([batch, *counts, *kernel, channels]).simple()
        taps = [te.reduce_axis(n, f"r{axis}") for axis, n in enumerate(kernel)]
        k = te.reduce_axis(depth, "rc")

        def element(at: list[Value]) -> Value:
            channel = at[1] // (outputs // self.groups) * depth + k if self.groups > 1 else k
            term = patches[[at[0], *at[2:], *taps, channel]] * w[[at[1], k, *taps]]
            return te.sum(term, [*taps, k])

        return plus_bias(
            compute([batch, outputs, *counts], element, "conv", channels_last(x)), bias
        )

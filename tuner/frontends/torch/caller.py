"""Calls a compiled model with PyTorch's tensors, as a convention says."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from tuner.frontends.torch.caches import GrowingCaches
from tuner.frontends.torch.convention import Convention, Input, Output, Slot, Step
from tuner.frontends.torch.values import address_of, new_array, picker, to_array, to_tensor
from tuner.runtime.outputs import allocator

Feeds = dict[str, Any]


class Caller:
    """`function` tells the graphs of one of the user's functions from those of others."""

    def __init__(self, convention: Convention, run: Any, function: object) -> None:
        self.convention, self.run = convention, run
        self._caches = GrowingCaches(convention, run, function)
        inputs = convention.inputs
        self._fixed = _LentArrays([x for x in inputs if x.is_fixed], address_of)
        self._varying = _LentArrays(
            [x for x in inputs if x.is_lent and not x.is_fixed and x not in self._caches.pasts],
            lambda x: (address_of(x), x.shape, x.stride()),
        )
        self._others = [x for x in inputs if not x.is_lent]
        self.overwritten = _overwritten(convention, getattr(run, "overwrites", {}))

    def __call__(self, args: Sequence[Any], watch: Callable[[Feeds], None] | None = None) -> Any:
        """`watch` is shown all of the model's inputs."""
        convention, values = self.convention, list(args)
        _take(convention.first, values)
        for x in self.overwritten.values():
            args[x.place].data_ptr()  # One that shares its memory until it is written gets its own.
        feeds = self._fixed.arrays(args) | self._varying.arrays(args)
        for x in self._others:
            feeds[x.name] = to_array(values[x.place], x.order)
        for name, n in convention.sizes.items():
            feeds[name] = np.empty((0, max(args[n], -1 - args[n])), bool)
        if watch:
            watch(feeds | self._caches.arrays(args))
        out = {name: feeds[x.name] for name, x in self.overwritten.items()}
        token = allocator.set(new_array)
        try:
            found = self._caches.run(args, feeds, out)
        finally:
            allocator.reset(token)
        for output in convention.outputs:
            if (written := self.overwritten.get(output.name)) is not None:
                values.append(args[written.place])
            else:
                values.append(_for_pytorch(found[output.name], output))
        _take(convention.last, values)
        if convention.written:
            _write(convention.written, values)
        results = [values[x.place] if type(x) is Slot else x for x in convention.results]
        for (
            n,
            axes,
        ) in convention.dynamic.items():  # So that the next graph is dynamic from the start
            results[n]._dynamo_propagated_dynamic_indices = set(axes)
        self._caches.note(values)
        return results


class _LentArrays:
    """Arrays for some arguments, such as a model's hundreds of weights. Each is made again only
    when its tensor's `mark` changes. They keep no tensor alive, and are read only while a caller
    has one with that mark."""

    def __init__(self, inputs: Sequence[Input], mark: Callable[[torch.Tensor], object]) -> None:
        self._inputs, self._mark, self._pick = inputs, mark, picker([x.place for x in inputs])
        self._last: tuple[list[object], Feeds] = [None] * len(inputs), {}

    def arrays(self, args: Sequence[Any]) -> Feeds:
        marks, (before, arrays) = list(map(self._mark, self._pick(args))), self._last
        if marks != before:
            arrays = arrays | {
                x.name: to_array(args[x.place], x.order, borrowed=True)
                for x, now, then in zip(self._inputs, marks, before, strict=True)
                if now != then
            }
            self._last = marks, arrays
        return arrays


def _overwritten(convention: Convention, overwrites: Mapping[str, str]) -> dict[str, Input]:
    """The outputs that kernels write straight into the argument whose new value they are."""
    inputs = {x.name: x for x in convention.inputs if x.is_lent and x.is_dense}
    pairs = ((y, inputs.get(overwrites.get(y.name, ""))) for y in convention.outputs)
    return {
        y.name: x
        for y, x in pairs
        if x and x.order == y.order and convention.written.get(x.place) == Slot(y.place)
    }


def _take(steps: Sequence[Step], values: list[Any]) -> None:
    def value_of(x: Any) -> Any:
        return values[x.place] if type(x) is Slot else x

    if steps:
        with torch.no_grad():
            for function, *operands in steps:
                args, keywords = fx.node.map_aggregate(operands, value_of)
                values.append(function(*args, **keywords))


def _write(written: Mapping[int, Slot], values: Sequence[Any]) -> None:
    with torch.no_grad():
        for n, slot in written.items():
            if values[slot.place] is not values[n]:
                values[n].copy_(values[slot.place])
            elif not values[n].is_inference():
                torch.autograd.graph.increment_version(values[n])


def _for_pytorch(value: Any, output: Output) -> Any:
    if output.order is None:
        return value
    if output.device is None:
        return value.item()
    return to_tensor(
        np.asarray(value) if isinstance(value, np.generic) else value, output.order, output.device
    )

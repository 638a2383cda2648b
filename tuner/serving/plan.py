"""What one call of a model does at given sizes, on any device: which kernel touches which bytes.

It follows from formulas in the dimensions, so that a plan takes microseconds.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import Extent, as_index
from tuner.graph.sizes import Requirement
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Formula, Sizes, formula, sized_shape
from tuner.serving.inputs import Shapes, read_sizes

ALIGNMENT = 256  # What CUDA's allocator gives, and a whole number of any CPU's cache lines.


class Plan(NamedTuple):
    """`offsets` has each buffer's place in the arena, and 0 for the inputs and outputs."""

    sizes: Sizes
    offsets: Array
    arena_bytes: int
    outputs: Shapes


@dataclass(frozen=True)
class Planner:
    """Buffers are numbered from the inputs, through the outputs, to the other layers' results.

    The arena is a row of `slots`, each as large as the largest of its sizes in bytes. `homes` has
    each buffer's slot, and its offset in that.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    requirements: tuple[Requirement, ...]
    slots: tuple[tuple[Extent, ...], ...]
    homes: tuple[tuple[int, int], ...]

    def plan(self, shapes: Shapes) -> Plan:
        """The plan for inputs of these shapes, or an error that says why they do not fit."""
        sizes = self._sizes(shapes)
        for slack, need in self._slacks.items():
            if slack(sizes) < 0:
                values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise ArgumentError(
                    f"the model cannot run with {values}: "
                    f"its node {need.node!r} needs {need.small} <= {need.large}"
                )
        lengths = (max(0, *sized_shape(slot, sizes)) for slot in self.slots)
        starts = [0, *itertools.accumulate(n + -n % ALIGNMENT for n in lengths)]
        if starts[-1] >> 62:
            raise ArgumentError(f"at these sizes the model needs {starts[-1]:,} bytes")
        slot_of, offsets = self._homes
        outputs = self._output_shapes.at(sizes)
        return Plan(sizes, np.array(starts, np.int64)[slot_of] + offsets, starts[-1], outputs)

    def _sizes(self, shapes: Shapes) -> Sizes:
        try:
            sizes = {name: shapes[n][axis] for name, (n, axis) in self._axes.items()}
            if self._input_shapes.at(sizes) == shapes:
                return sizes
        except LookupError:
            pass
        return read_sizes(self.inputs, shapes)  # It finds the words for what is wrong.

    @cached_property
    def _axes(self) -> Mapping[str, tuple[int, int]]:
        """The input and the axis at which each dimension is read."""
        found: dict[str, tuple[int, int]] = {}
        for n, argument in enumerate(self.inputs):
            for axis, size in enumerate(argument.shape):
                if var := as_index(size).var:
                    found.setdefault(var.name, (n, axis))
        return found

    @cached_property
    def _slacks(self) -> Mapping[Formula, Requirement]:
        first: dict[Extent, Requirement] = {}
        for need in self.requirements:
            first.setdefault(need.large - need.small, need)
        return {formula(slack): need for slack, need in first.items()}

    @cached_property
    def _homes(self) -> Array:
        return np.array(self.homes, np.int64).reshape(-1, 2).T.copy()

    @cached_property
    def _input_shapes(self) -> _Shapes:
        return _Shapes(self.inputs)

    @cached_property
    def _output_shapes(self) -> _Shapes:
        return _Shapes(self.outputs)


class _Shapes:
    """A decoder has dozens of arguments of one shape, which is worked out once."""

    def __init__(self, arguments: tuple[Argument, ...]) -> None:
        self._distinct = list(dict.fromkeys(x.shape for x in arguments))
        self._which = [self._distinct.index(x.shape) for x in arguments]

    def at(self, sizes: Sizes) -> Shapes:
        sized = [sized_shape(shape, sizes) for shape in self._distinct]
        return tuple([sized[n] for n in self._which])

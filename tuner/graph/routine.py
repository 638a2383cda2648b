"""Cuts stages into groups region by region, and puts the controls between the groups."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from registry.workload import Tensor
from registry.workload.scalar.ranges import bounds
from tuner.graph.passes.partition import partition
from tuner.graph.passes.single_rows import following, single_rows
from tuner.graph.regions import Write, read_by
from tuner.graph.sizes import dims_in
from tuner.graph.tensors import Alias, Captured, storage
from tuner.serving.blueprint import Requirement
from tuner.serving.controls import Choice, Item, Repeat, Routine, with_buffers


class Cut:
    """`groups` has the stages of each layer, in the order of the `routine`, which is empty if there
    are no controls. `changed` has what takes the place of some stages."""

    def __init__(self, controls: Sequence[Any], roots: Sequence[Tensor], late: frozenset[str]):
        self.groups: list[list[Tensor]] = []
        self.changed: dict[Tensor, Tensor] = {}
        self._buffers: dict[Tensor, Tensor] = {}
        self._late = late
        routine = self._block(controls, roots, is_region=False)
        self.routine = with_buffers(routine, self.home) if controls else ()

    def home(self, x: Tensor) -> Tensor:
        """The buffer that it lies in."""
        x = following(storage(x), self.changed)
        return self.home(x.outer) if isinstance(x, Captured) else self._buffers.get(x, x)

    def at_home(self, x: Tensor) -> Tensor:
        """What a layer reads in its place."""
        home = self.home(x)
        return x if home is storage(x) else Alias("", x.shape, x.dtype, of=home)

    def _block(self, controls: Sequence[Any], roots: Sequence[Tensor], is_region: bool) -> Routine:
        """A control comes as soon as it can, so the layers that need its dimensions follow it."""
        needs = [read_by(control) for control in controls]
        # Through an alias, each is stored whoever else reads it.
        stored = [Alias("", x.shape, x.dtype, of=storage(x)) for each in needs for x in each]
        self.changed |= (changed := single_rows([*stored, *roots]))
        waiting = deque(partition([following(x, changed) for x in (*stored, *roots)]))
        unmade, routine = {group[-1] for group in waiting}, list[Item]()

        def add_layer() -> None:
            routine.extend(self._guards(group := waiting.popleft(), is_region))
            routine.append(len(self.groups))
            self.groups.append(group)
            unmade.remove(group[-1])

        for control, own in zip(controls, needs, strict=True):
            while not unmade.isdisjoint(following(storage(x), changed) for x in own):
                add_layer()
            if isinstance(control, Write):
                self._buffers[following(control.stage, changed)] = control.buffer
            elif isinstance(control, Choice | Repeat):
                inner = tuple(self._block(x, [], is_region=True) for x in control.routines)
                routine.append(replace(control, routines=inner))
            else:
                routine.append(control)
        while waiting:
            add_layer()
        return tuple(routine)

    def _guards(self, group: Sequence[Tensor], is_region: bool) -> list[Requirement]:
        """No extent of a late layer may be negative, as a window's is over too few elements."""
        extents = dict.fromkeys(n for stage in group for n in stage.extents)
        used = dims_in(extents).union(var.name for stage in group for var in stage.dims)
        is_late = is_region or not self._late.isdisjoint(used)
        return [Requirement(0, n, group[-1].name) for n in extents if is_late and bounds(n)[0] < 0]

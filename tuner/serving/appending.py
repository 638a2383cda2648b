"""Calls a model whose growing inputs lie at the start of longer arrays, which the caller owns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tuner.serving.entry import Entry
from tuner.serving.executor import Executor
from tuner.serving.inputs import checked_inputs

_Shapes: TypeAlias = Sequence[Sequence[int]]


class Appender:
    """For each of the blueprint's `growths`, a call has the address of such an array and the shape
    of its filled part. Every array has the length `room` along its axis. The call gives the other
    outputs, and those shapes afterwards.

    Many threads may call it at once.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, plan = executor, executor.plan
        self.growths = executor.blueprint.growths
        pasts = [plan.inputs[x.past] for x in self.growths]
        self._presents = [plan.outputs[x.present] for x in self.growths]
        sizes = (n for x in pasts for n in range(x.shape.start, x.shape.stop))
        self._registers = np.array(
            [plan.room, *(x.address for x in pasts + self._presents), *sizes]
        )
        self._idle: list[Entry] = []

    def room_needed(self, inputs: Mapping[str, Any], shapes: _Shapes) -> int:
        frame = self._executor.sized(self._executor.plan.frame, self._all_shapes(inputs, shapes))
        pairs = zip(self.growths, self._presents, strict=True)
        return max(int(frame[port.shape][x.axis]) for x, port in pairs)

    def __call__(
        self,
        inputs: Mapping[str, Any],
        out: object,
        addresses: Sequence[int],
        shapes: _Shapes,
        room: int,
    ) -> tuple[dict[str, Any], list[Any]] | None:
        """None if the room is too small."""
        try:
            entry = self._idle.pop()
        except IndexError:
            entry = Entry(self._executor, self.growths)
        try:
            entry.frame[self._registers] = [room, *addresses, *addresses, *itertools.chain(*shapes)]
            if (results := entry.quickly(inputs, out)) is None:
                if self.room_needed(inputs, shapes) > room:
                    return None
                arrays = checked_inputs(entry.inputs, inputs, self._executor.device)
                frame = self._executor.sized(entry.frame, self._all_shapes(arrays, shapes))
                results = entry.run(frame, arrays, out)
            return results, [entry.frame[x.shape].tolist() for x in self._presents]
        finally:
            self._idle.append(entry)

    def _all_shapes(self, inputs: Mapping[str, Any], pasts: _Shapes) -> dict[str, tuple[int, ...]]:
        grown = {x.past: tuple(shape) for x, shape in zip(self.growths, pasts, strict=True)}
        return {name: x.shape for name, x in inputs.items()} | grown

"""Calls a model whose growing inputs lie at the start of longer arrays, which the caller owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.serving.entry import Entry
from tuner.serving.executor import Executor
from tuner.serving.inputs import checked_inputs


class Past(NamedTuple):
    """Where such an array starts, and the shape of its filled part."""

    address: int
    shape: Sequence[int]


class Appender:
    """A call has a `Past` for each of the blueprint's growths, and every array has the length
    `room` along its axis. It gives the other outputs, and the length of each past afterwards.

    Many threads may call it at once.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, plan = executor, executor.plan
        self.growths = executor.blueprint.growths
        ports = [(plan.inputs[x.past], plan.outputs[x.present]) for x in self.growths]
        registers = [plan.room]
        for past, present in ports:
            registers += [past.address, present.address, *range(past.shape.start, past.shape.stop)]
        self._registers = np.array(registers)
        self._lengths = np.array(
            [plan.outputs[x.present].shape.start + x.axis for x in self.growths]
        )
        self._idle: list[Entry] = []

    def room_needed(self, inputs: Mapping[str, Any], shapes: Sequence[Sequence[int]]) -> int:
        """With pasts of these shapes."""
        executor = self._executor
        return int(
            executor.sized(executor.plan.frame, self._shapes(inputs, shapes))[self._lengths].max()
        )

    def __call__(
        self, inputs: Mapping[str, Any], out: object, pasts: Sequence[Past], room: int
    ) -> tuple[dict[str, Any], list[int]] | None:
        """None if the room is too small."""
        try:
            entry = self._idle.pop()
        except IndexError:
            entry = Entry(self._executor, self.growths)
        try:
            words = (word for x in pasts for word in (x.address, x.address, *x.shape))
            entry.frame[self._registers] = [room, *words]
            if (results := entry.quickly(inputs, out)) is None:
                if self.room_needed(inputs, shapes := [x.shape for x in pasts]) > room:
                    return None
                arrays = checked_inputs(entry.inputs, inputs, self._executor.device)
                frame = self._executor.sized(entry.frame, self._shapes(arrays, shapes))
                results = entry.run(frame, arrays, out)
            return results, entry.frame[self._lengths].tolist()
        finally:
            self._idle.append(entry)

    def _shapes(
        self, inputs: Mapping[str, Any], pasts: Sequence[Sequence[int]]
    ) -> dict[str, tuple[int, ...]]:
        grown = {x.past: tuple(shape) for x, shape in zip(self.growths, pasts, strict=True)}
        return {name: x.shape for name, x in inputs.items()} | grown

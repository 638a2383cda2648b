"""Times work on the GPU's own clock, with none of what it reads in the L2 cache.

Events resolve half a microsecond, and a launch from Python takes longer than a small kernel. So
the work is repeated in one graph, which the GPU runs without the host. Each repeat reads its own
copy of the inputs and constants, and the cache is overwritten before each replay.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.backends.cuda.device import Device
from tuner.backends.cuda.route import Leg, Route, aligned_offsets
from tuner.backends.protocol import Misbehaved
from tuner.runtime.memory import POISON
from tuner.runtime.program import Sizes

GRAPH_SECONDS = 400e-6
MOST_REPEATS = 128
_CACHES_FLUSHED = 4  # Flushing also keeps the GPU busy while the host enqueues the work.
_CACHES_COPIED = 2


def copies_for(gpu: Device, size: int, repeats: int) -> int:
    """How many copies of data of this size it takes for each to leave the cache between uses."""
    return min(repeats, math.ceil(_CACHES_COPIED * gpu.cache_bytes / max(size, 1)))


def cold_seconds(gpu: Device, work: Callable[[], object]) -> float:
    """The time of what `work` puts on the device's stream, after the cache is flushed."""
    memory, start, stop = _equipment(gpu)
    gpu.fill(int(memory), 0, _CACHES_FLUSHED * gpu.cache_bytes)
    gpu.call("cuEventRecord", start, gpu.stream)
    work()
    gpu.call("cuEventRecord", stop, gpu.stream)
    gpu.call("cuEventSynchronize", stop)
    gpu.call("cuEventElapsedTime_v2", ctypes.byref(elapsed := ctypes.c_float()), start, stop)
    return max(elapsed.value * 1e-3, 1e-9)


@functools.cache
def _equipment(gpu: Device) -> tuple[Any, ...]:
    events = (gpu.make("cuEventCreate", None, 0) for _ in range(2))
    made = gpu.allocate(_CACHES_FLUSHED * gpu.cache_bytes), *events
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))  # Never freed, like the device.
    return made


class CudaStopwatch:
    """`leg` has its inputs and outputs at its places in `addresses`."""

    def __init__(self, gpu: Device, leg: Leg, sizes: Sizes, addresses: Sequence[int]) -> None:
        self._gpu, self._leg, self._sizes = gpu, leg, sizes
        self._addresses = [int(addresses[place]) for place in leg.places]
        self._seconds, self._repeats = math.inf, 0
        self._replay: Callable[[], object] = lambda: None
        with gpu.active():
            once = Route(gpu, [leg], as_graph=False).at(sizes)
            self._memory: list[Any] = [gpu.allocate(once.workspace_bytes), None]
        gpu.keep(self, self._memory)
        self._workspace, self._workspace_bytes = int(self._memory[0]), once.workspace_bytes
        self._once = functools.partial(once.run, np.array(addresses, np.int64), self._workspace)

    def check(self) -> float:
        """Its seconds include the host's delays between launches."""

        def checked() -> None:
            if self._once() is not None:
                raise Misbehaved("it reported an index out of range on valid data")

        with self._gpu.active():
            self._gpu.fill(self._workspace, POISON, self._workspace_bytes)
            self._seconds = cold_seconds(self._gpu, checked)
        return self._seconds

    def run(self, calls: int) -> float:
        """The seconds that so many calls take, at the rate of at least that many."""
        if self._seconds == math.inf:
            self.check()
        with self._gpu.active():
            while 2 * self._repeats <= (wanted := self._wanted_repeats()):
                self._build(wanted)
                cold_seconds(self._gpu, self._replay)  # The first launch makes the graph.
                self._time(1)
            self._time(math.ceil(calls / self._repeats))
        return self._seconds * calls

    def _wanted_repeats(self) -> int:
        return min(math.ceil(GRAPH_SECONDS / self._seconds), MOST_REPEATS)

    def _time(self, replays: int) -> None:
        total = sum(cold_seconds(self._gpu, self._replay) for _ in range(replays))
        self._seconds = total / (replays * self._repeats)

    def _build(self, repeats: int) -> None:
        gpu, leg, function = self._gpu, self._leg, self._leg.function.at(self._sizes)
        inputs = len(function.inputs)
        sizes = [argument.nbytes for argument in (*function.inputs, *function.bound)]
        *starts, size = aligned_offsets(sizes)
        copies = copies_for(gpu, size, repeats)
        sources, step = [*self._addresses[:inputs], *leg.bound], 0
        if copies > 1:
            self._memory[1] = gpu.allocate(copies * size)
            first, step = int(self._memory[1]), size
            for start, source, length in zip(starts, sources, sizes, strict=True):
                gpu.copy(first + start, source, length)
            for done in (1 << n for n in range((copies - 1).bit_length())):
                gpu.copy(first + done * size, first, min(done, copies - done) * size)
            sources = [first + start for start in starts]
        legs = []
        for n in range(repeats):
            read = [source + n % copies * step for source in sources]
            fixed = [*read[:inputs], *self._addresses[inputs:], *read[inputs:]]
            legs.append(leg._replace(places=[], bound=fixed))
        launcher = Route(gpu, legs, as_graph=True, checked=False).at(self._sizes)
        self._replay = functools.partial(launcher.run, np.zeros(0, np.int64), self._workspace)
        self._repeats = repeats

"""Times work on the GPU's own clock.

Events resolve half a microsecond, and a launch from Python takes longer than a small kernel. So
the work is captured many times over in one graph, which the GPU runs without the host.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence

from tuner.backends.cuda.device import Device
from tuner.backends.cuda.module import DeviceCode
from tuner.backends.protocol import Misbehaved
from tuner.runtime.memory import POISON

GRAPH_SECONDS = 400e-6
MOST_REPEATS = 256
LONG_SECONDS = 5e-3  # The host's delay is lost in a graph that lasts this long.

_THREAD_LOCAL = 1  # CUstreamCaptureMode: other threads may use CUDA during a capture.


class _Graph:
    def __init__(self, gpu: Device, enqueue: Callable[[], object], repeats: int) -> None:
        self._gpu, self.repeats = gpu, repeats
        self._stream, self._handle = ctypes.c_void_p(gpu.stream.handle), ctypes.c_void_p()
        captured = ctypes.c_void_p()
        gpu.call("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL)
        try:
            for _ in range(repeats):
                enqueue()
        finally:
            gpu.call("cuStreamEndCapture", self._stream, ctypes.byref(captured))
        try:
            flags = ctypes.c_uint64(0)
            gpu.call("cuGraphInstantiateWithFlags", ctypes.byref(self._handle), captured, flags)
        finally:
            gpu.call("cuGraphDestroy", captured)

    def launch(self) -> None:
        self._gpu.call("cuGraphLaunch", self._handle, self._stream)

    def __del__(self) -> None:
        if self._handle and not sys.is_finalizing():
            self._gpu.library.cuGraphExecDestroy(self._handle)  # A lost GPU may refuse.


class CudaStopwatch:
    def __init__(self, code: DeviceCode, addresses: Sequence[int]) -> None:
        self._code, self._enqueue = code, functools.partial(code.launch, addresses)
        self._gpu = gpu = code.gpu
        self._graphs: list[_Graph] = []
        self._seconds = math.inf
        with gpu.active():
            self._events = [gpu.driver.Event(), gpu.driver.Event()]
        gpu.keep(self, (self._events, self._graphs))

    def check(self) -> float:
        """Its seconds include the host's delays between launches."""
        code = self._code
        with self._gpu.active():
            for argument, pointer in zip(code.function.scratch, code.scratch, strict=False):
                self._gpu.fill(pointer, POISON, argument.nbytes)
            self._seconds = self._between_events(self._enqueue)
            if code.met_bad_index():
                raise Misbehaved("it reported an index out of range on valid data")
        return self._seconds

    def run(self, calls: int) -> float:
        """The seconds that so many calls take, at the rate of at least that many."""
        if self._seconds == math.inf:
            self.check()
        with self._gpu.active():
            while not self._graphs or self._graphs[0].repeats * 2 <= self._wanted_repeats():
                self._graphs[:] = [_Graph(self._gpu, self._enqueue, self._wanted_repeats())]
                self._replay(1)
            self._replay(math.ceil(calls / self._graphs[0].repeats))
        return self._seconds * calls

    def _wanted_repeats(self) -> int:
        return min(math.ceil(GRAPH_SECONDS / self._seconds), MOST_REPEATS)

    def _replay(self, times: int) -> None:
        (graph,) = self._graphs
        if self._seconds * graph.repeats < LONG_SECONDS:
            graph.launch()  # Keeps the GPU busy while the host enqueues what is timed.
        total = self._between_events(graph.launch, times)
        self._seconds = total / (times * graph.repeats)

    def _between_events(self, work: Callable[[], object], times: int = 1) -> float:
        start, stop = self._events
        start.record(self._gpu.stream)
        for _ in range(times):
            work()
        stop.record(self._gpu.stream)
        stop.synchronize()
        return max(float(stop.time_since(start)) * 1e-3, 1e-9)

"""Launches a row of kernels: one by one, or as a CUDA graph that is corrected rather than rebuilt.

All their parameters lie in one table. A call fills in its addresses and sizes, and only the nodes
whose part of the table has changed since the last call are given to the driver again.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.target.gpu import DeviceLimits
from tuner.backends.cuda.device import Device
from tuner.runtime.memory import Array
from tuner.runtime.program import DEVICE_ALIGNMENT, Function, Sizes, sized_shape

# CUDA_KERNEL_NODE_PARAMS
_NODE = np.dtype(
    [
        ("function", "u8"),
        ("grid", "u4", 3),
        ("block", "u4", 3),
        ("shared_bytes", "u4"),
        ("parameters", "u8"),
        ("unused", "u8", 3),
    ],
    align=True,
)
_ADDRESS, _FIXED, _SCRATCH, _SIZE, _STATUS = range(5)  # Where a parameter comes from.


def aligned_offsets(sizes: Iterable[int]) -> list[int]:
    """Where arrays of so many bytes start when laid one after another, and where the last ends."""
    return list(itertools.accumulate((n + -n % DEVICE_ALIGNMENT for n in sizes), initial=0))


class Leg(NamedTuple):
    """One call of a function: its inputs and outputs are at `places` among the addresses of a run,
    and its constants at `bound`. All of that lasts as long as `owner`."""

    function: Function
    kernels: Sequence[c_void_p]
    places: Sequence[int]
    bound: Sequence[int]
    owner: object


class Route:
    """Make it while the device is active. Its legs use the same workspace, one after another.

    Unless `checked`, a run does not wait to learn of indices out of range.
    """

    def __init__(
        self, gpu: Device, legs: Sequence[Leg], as_graph: bool, checked: bool = True
    ) -> None:
        self.gpu, self.legs, self._as_graph, self._checked = gpu, legs, as_graph, checked
        self._functions = list({id(leg.function): leg.function for leg in legs}.values())
        self._dims = list(dict.fromkeys(name for f in self._functions for name in f.dims))
        rows, self._grid_of = self._rows()
        self._launches = [
            pair for x in legs for pair in zip(x.kernels, x.function.launches, strict=True)
        ]
        kinds, self._sources = np.array([*itertools.chain(*rows)], np.int64).reshape(-1, 2).T
        self._where = [np.flatnonzero(kinds == kind) for kind in range(_STATUS + 1)]
        self._places = self._sources[self._where[_ADDRESS]]
        self._node_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])

        self._table = np.zeros(len(kinds), np.int64)
        self._pointers = self._table.ctypes.data + 8 * np.arange(len(kinds))
        self._nodes = nodes = np.zeros(len(rows), _NODE)
        starts = itertools.accumulate(map(len, rows), initial=0)
        for node, (kernel, launch), start in zip(nodes, self._launches, starts, strict=False):
            node["function"], node["block"] = kernel.value or 0, launch.block
            node["shared_bytes"] = launch.shared_bytes
            node["parameters"] = self._pointers.ctypes.data + 8 * start

        self._lock, self._graphs = threading.Lock(), dict[bytes, _Graph]()
        self._filled: tuple[object, ...] = ()
        may_fault = any(function.checks_indices for function in self._functions)
        self._status = np.zeros(len(legs) * may_fault, np.int32)
        memory = gpu.allocate(self._status.nbytes) if self._status.size else 0
        gpu.keep(self, (memory, self._graphs))
        if address := int(memory):
            gpu.fill(address, 0, self._status.nbytes)
            gpu.wait()
        self._status_at = address

    def at(self, sizes: Sizes) -> Launcher:
        grids = [sized_shape(x.grid, sizes) for f in self._functions for x in f.launches]
        limits = DeviceLimits.grid
        for grid in grids:
            if any(size > most for size, most in zip(grid, limits, strict=True)):
                raise ArgumentError(f"at {sizes} a launch has {grid} blocks, past {limits}")
        offsets, most = list[int](), 0
        for function in self._functions:
            lengths = (max(argument.at(sizes).nbytes, 1) for argument in function.scratch)
            *starts, end = aligned_offsets(lengths)
            offsets, most = offsets + starts, max(most, end)
        table = self._sources.copy()
        for kind, values in ((_SCRATCH, offsets), (_SIZE, [sizes[name] for name in self._dims])):
            table[self._where[kind]] = np.array(values, np.int64)[table[self._where[kind]]]
        own = np.array(grids, np.int64).reshape(-1, 3).clip(0)[self._grid_of]
        return Launcher(self, table, own, most)

    def run(self, launcher: Launcher, addresses: Array, workspace: int) -> int | None:
        gpu, captured = self.gpu, self.gpu.thread.capturing
        with self._lock:
            self._fill(launcher, workspace, captured)
            self._table[self._where[_ADDRESS]] = addresses[self._places]
            if self._as_graph and not captured:  # A graph cannot be launched into a capture.
                self._launch_graph(launcher)
            else:
                stream = gpu.stream
                for head, parameters in launcher.calls or self._calls_of(launcher):
                    gpu.call("cuLaunchKernel", *head, stream, parameters, None)
            looks = self._status_at and self._checked and not captured
            return self._first_fault() if looks else None

    def _rows(self) -> tuple[list[list[tuple[int, int]]], list[int]]:
        """For each launch: where its parameters come from, and which distinct launch it is."""
        firsts, scratch, launches = {}, 0, 0
        for function in self._functions:
            firsts[id(function)] = scratch, launches
            scratch, launches = scratch + len(function.scratch), launches + len(function.launches)
        rows, grids = [], list[int]()
        for position, (function, _, places, bound, _) in enumerate(self.legs):
            scratch, launches = firsts[id(function)]
            own = [(_ADDRESS, place) for place in places] + [(_FIXED, at) for at in bound]
            own += [(_SCRATCH, scratch + n) for n in range(len(function.scratch))]
            own += [(_SIZE, self._dims.index(name)) for name in function.dims]
            own.append((_STATUS, 4 * position))
            rows += [[own[slot] for slot in launch.slots] for launch in function.launches]
            grids += range(launches, launches + len(function.launches))
        return rows, grids

    def _fill(self, launcher: Launcher, workspace: int, captured: bool) -> None:
        """All of the table but the addresses."""
        if (state := (id(launcher.table), workspace, captured)) != self._filled[:3]:
            self._table[:] = launcher.table
            self._table[self._where[_SCRATCH]] += workspace
            self._table[self._where[_STATUS]] += self._status_at
            if captured:  # A replay's faults must not be taken for a later call's.
                self._table[self._where[_STATUS]] = int(self.gpu.unread)
            self._nodes["grid"], self._filled = launcher.grids, (*state, launcher.table)

    def _calls_of(self, launcher: Launcher) -> list[tuple[tuple[Any, ...], c_void_p]]:
        for n in launcher.running.tolist():
            (kernel, launch), grid = self._launches[n], launcher.grids[n].tolist()
            head = kernel, *grid, *launch.block, launch.shared_bytes
            launcher.calls.append((head, c_void_p(int(self._nodes["parameters"][n]))))
        return launcher.calls

    def _launch_graph(self, launcher: Launcher) -> None:
        gpu, key = self.gpu, launcher.running.tobytes()
        if (graph := self._graphs.get(key)) is None:
            with gpu.active():
                graph = self._graphs[key] = _Graph(gpu, self._nodes, launcher, self._table)
        elif graph.grids is not launcher.grids or graph.table.tobytes() != self._table.tobytes():
            changed = (graph.grids != launcher.grids).any(axis=1)
            changed[self._node_of[graph.table != self._table]] = True
            graph.correct(self._nodes, np.flatnonzero(changed).tolist())
            graph.table[:], graph.grids = self._table, launcher.grids
        gpu.call("cuGraphLaunch", graph.runnable, gpu.stream)

    def _first_fault(self) -> int | None:
        """Finding out waits for the GPU."""
        self.gpu.download(self._status, self._status_at)
        if not self._status.any():
            return None
        self.gpu.fill(self._status_at, 0, self._status.nbytes)
        self.gpu.wait()
        return int(self._status.argmax())


class Launcher:
    """A route at some sizes. `table` lacks only what comes with each call."""

    def __init__(self, route: Route, table: Array, grids: Array, workspace_bytes: int) -> None:
        self.route, self.table, self.grids = route, table, grids
        self.workspace_bytes = workspace_bytes
        self.running = np.flatnonzero(grids.all(axis=1))  # The launches with something to do
        self.calls: list[tuple[tuple[Any, ...], c_void_p]] = []

    def run(self, addresses: Array, workspace: int) -> int | None:
        """Returns the position of the first leg that met an index out of range, if any did."""
        return self.route.run(self, addresses, workspace)


class _Graph:
    """A chain of kernel nodes. `table` and `grids` are what the driver has now."""

    def __init__(self, gpu: Device, nodes: Array, launcher: Launcher, table: Array) -> None:
        self._gpu, self.table, self.grids = gpu, table.copy(), launcher.grids
        self._graph = gpu.make("cuGraphCreate", "cuGraphDestroy", 0)
        self._handles: dict[int, c_void_p] = {}
        last = c_void_p()
        for n in launcher.running.tolist():
            after = (byref(last), c_size_t(1)) if last else (None, c_size_t(0))
            described = c_void_p(nodes.ctypes.data + n * nodes.itemsize)
            last = gpu.make("cuGraphAddKernelNode_v2", None, self._graph, *after, described)
            self._handles[n] = last
        flags = c_uint64(0)
        self.runnable = gpu.make(
            "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", self._graph, flags
        )

    def correct(self, nodes: Array, changed: Sequence[int]) -> None:
        """Launches that are under way keep what they were given."""
        first = nodes.ctypes.data
        for n in changed:
            if handle := self._handles.get(n):
                described = c_void_p(first + n * nodes.itemsize)
                self._gpu.call(
                    "cuGraphExecKernelNodeSetParams_v2", self.runnable, handle, described
                )

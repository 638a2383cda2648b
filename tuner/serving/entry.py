"""Calls a model's program on users' arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.runtime import tape
from tuner.runtime.arguments import plain
from tuner.runtime.device import ARENA, ARENA_BYTES, HOST
from tuner.runtime.entry import builtin
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.outputs import allocator, new_output
from tuner.runtime.program import Argument
from tuner.runtime.staging import Staging
from tuner.serving.blueprint import Growth
from tuner.serving.containers import containers_among
from tuner.serving.executor import Executor
from tuner.serving.inputs import among, checked_outputs, lying_at


class Entry:
    """It takes and gives all but what is `resident`. The shapes and addresses of that are in its
    `frame`, which then follows each call that succeeds."""

    def __init__(self, executor: Executor, resident: Collection[Growth] = ()) -> None:
        self.executor, plan = executor, executor.plan
        self.frame, self._has_state = plan.frame.copy(), bool(resident)
        pasts, presents = {x.past for x in resident}, {x.present for x in resident}
        self._inputs = {name: x for name, x in plan.inputs.items() if name not in pasts}
        self._outputs = {name: x for name, x in plan.outputs.items() if name not in presents}
        self.inputs = {name: x.argument for name, x in self._inputs.items()}
        native, has_lists = executor.pipeline.native, containers_among(plan.outputs)
        self._has_late = bool(executor.blueprint.late)
        self._native = self._bound(*native) if native and not has_lists else None

    def quickly(self, inputs: object, out: object) -> dict[str, Any] | None:
        """A whole call in native code. None unless it is plainly right, and of a known kind."""
        if self._native is None or not isinstance(inputs, (dict, Mapping)):
            return None
        if self._has_late and self.executor.watches_late:
            return None
        if out is None:  # The copies keep the arrays alive, whatever another thread does.
            return self._native({**inputs}, {}, allocator.get())
        is_known = isinstance(out, dict) and out.keys() <= self._outputs.keys()
        return self._native({**inputs}, {**out}, allocator.get()) if is_known else None  # type: ignore[dict-item]

    def run(
        self, frame: Array, inputs: Mapping[str, Operand], out: object = None, waits: bool = False
    ) -> dict[str, Any]:
        """`frame` is sized for these inputs. If one is on a device, new outputs are too, and unless
        it `waits` the call may not have ended there."""
        executor, given = self.executor, {} if out is None else among(self._outputs, out)

        def prepared(is_late: bool) -> tuple[dict[str, Operand], dict[str, Operand]]:
            ports = (x for x in self._outputs.values() if x.is_late == is_late)
            shapes = [replace(x.argument, shape=tuple(frame[x.shape].tolist())) for x in ports]
            own = {x.name: given[x.name] for x in shapes if x.name in given}
            views = checked_outputs(shapes, own, inputs, executor.device) if own else {}
            return views, self._arrays(shapes, inputs, views)

        views, outputs = prepared(is_late=False)
        with self._placed(frame, inputs, outputs, waits) as staging:
            if (failed := executor.pipeline.run(frame)) is not None:
                raise executor.failure(failed, frame)
            for name, array in outputs.items():
                staging.fetch(self._outputs[name].address, array)
            if staging.heap:
                late_views, late = prepared(is_late=True)
                for name, array in late.items():
                    staging.heap.read(int(frame[self._outputs[name].address]), np.asarray(array))
                views, outputs = views | late_views, {x: (outputs | late)[x] for x in self._outputs}
        for name, array in views.items():
            if not isinstance(array, DeviceArray) and not np.may_share_memory(array, outputs[name]):
                array[...] = outputs[name]
        if executor.watches_late:
            executor.notice_late(frame)
        if self._has_state:
            tape.run(executor.plan.advancing, frame)
            self.frame[:] = frame
        return for_user(outputs) | {name: given[name] for name in views}

    def times(self, frame: Array, inputs: Mapping[str, Operand], runs: int) -> list[Array]:
        """The seconds of each layer, in each run."""
        device, results = self.executor.device, self.run(frame, inputs)
        early = ((name, x) for name, x in results.items() if not self._outputs[name].is_late)
        outputs = {name: device.device_array(x, name) or x for name, x in early}
        with self._placed(frame, inputs, outputs, waits=True):
            each = [self.executor.pipeline.times(frame) for _ in range(runs)]
        calls, course = self.executor.blueprint.calls, self.executor.plan.course
        # The pauses, which are no layer's, are counted first and left out.
        layers = [1 + calls[step].layer if isinstance(step, int) else 0 for step in course]
        return [np.bincount(layers, seconds)[1:] for seconds in each]

    def _arrays(
        self,
        shapes: Sequence[Argument],
        inputs: Mapping[str, Operand],
        views: Mapping[str, Operand],
    ) -> dict[str, Operand]:
        """For the kernels to write the outputs into."""
        model = next((x for x in inputs.values() if isinstance(x, DeviceArray)), None)
        new = functools.partial(self.executor.device.empty_like, model) if model else new_output
        given = {name: x if isinstance(x, DeviceArray) else plain(x) for name, x in views.items()}
        for name, view in views.items():
            if lying_at(view, inputs) not in ([], [self.executor.overwrites.get(name)]):
                if isinstance(view, DeviceArray):
                    raise ArgumentError(
                        f"on a GPU, output {name!r} cannot overwrite an input: "
                        "give it its own array"
                    )
                given[name] = new_output(view.shape, view.dtype.name)  # It is copied afterwards.
        return {x.name: given[x.name] if x.name in given else new(x.shape, x.dtype) for x in shapes}

    @contextlib.contextmanager
    def _placed(
        self,
        frame: Array,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        waits: bool,
    ) -> Iterator[Staging]:
        """Memory that one call has to itself. The frame gains all addresses."""
        executor = self.executor
        with executor.device.queue((*inputs.values(), *outputs.values()), waits) as key:
            staging = executor.stagings.take(key)
            try:
                frame[ARENA] = staging.reserve("arena", int(frame[ARENA_BYTES]))
                for ports, arrays in ((self._inputs, inputs), (self._outputs, outputs)):
                    for name, array in arrays.items():
                        at = ports[name].address
                        frame[at] = staging.place(at, array, copy=arrays is inputs)
                frame[HOST] = staging.host
                tape.run(executor.plan.placing, frame)
                yield staging
            except BaseException:
                if staging.heap:  # A loop that did not end may have filled all memory.
                    staging.heap.clear()
                raise
            finally:
                executor.stagings.give_back(key, staging)

    def _bound(self, steps: int, table: int) -> Callable[..., dict[str, Any] | None]:
        """With the words that are a `%Model` to model_entry.ll."""
        executor, plan = self.executor, self.executor.plan
        ports = [*self._inputs.values(), *self._outputs.values()]
        dtypes = [np.dtype(x.argument.dtype) for x in ports]
        objects = executor.known, executor.stagings.lease, executor.stagings.give_back
        words = [self.frame.ctypes.data, self.frame.nbytes]
        words += [plan.sizing.ctypes.data, plan.placing.ctypes.data]
        words += [plan.advancing.ctypes.data * self._has_state, steps, table]
        words += [*map(id, objects), len(self._inputs), len(ports)]
        overwritten = [executor.overwrites.get(name) for name in self._outputs]
        others = [None] * len(self._inputs) + overwritten
        numbers: dict[str | None, int] = {name: n for n, name in enumerate(self._inputs)}
        for n, (x, shape, size, address, is_late) in enumerate(ports):
            words += [id(x.name), id(dtypes[n]), len(x.shape), shape.start, size, address]
            words += [numbers.get(others[n], n), is_late]
        return builtin("call_model", words, executor, self.frame, objects, dtypes)


def for_user(results: Mapping[str, Operand]) -> dict[str, Any]:
    return {name: x.owner if isinstance(x, DeviceArray) else x for name, x in results.items()}

"""Calls a GPU kernel on users' arrays, on the host or on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda import arrays
from tuner.backends.cuda.arrays import ALIGNMENT, View
from tuner.backends.cuda.device import Device
from tuner.backends.cuda.module import DeviceCode
from tuner.runtime.arguments import as_array, as_output, given_outputs, ordered_inputs, plain
from tuner.runtime.memory import Array
from tuner.runtime.program import BAD_INDEX_ADVICE, Argument, Function


class Caller:
    """NumPy arrays are copied, and the call waits for them. Device arrays are used where they lie:
    the call returns at once, in order with their stream. If an input is a device array, so are
    the outputs."""

    def __init__(self, function: Function, load: Callable[[], DeviceCode]) -> None:
        self.function, self._load = function, load
        self._loaded: list[DeviceCode] = []
        self._arguments = (*function.inputs, *function.outputs)
        self._labels = [f"input {argument.name!r}" for argument in function.inputs]
        self._labels += [f"output {argument.name!r}" for argument in function.outputs]
        self._staging: dict[int, int] = {}  # By slot, for arrays that cannot be used in place

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        if not self._loaded:
            self._loaded.append(self._load())
        module = self._loaded[0]  # The same for all, if several threads came at once.
        results = list(given_outputs(self.function, keywords.pop("out", None)))
        values = ordered_inputs(self.function, args, keywords)
        operands: list[View | Array] = [
            arrays.view_of(value, argument, "input") or plain(as_array(value, argument, "input"))
            for argument, value in zip(self.function.inputs, values, strict=True)
        ]
        model = next(
            (v for v, o in zip(values, operands, strict=True) if isinstance(o, View)), None
        )
        for n, argument in enumerate(self.function.outputs):
            if results[n] is None and model is None:
                results[n] = np.empty(argument.shape, argument.dtype)
            elif results[n] is None:
                results[n] = arrays.empty_like(model, argument)
            operands.append(self._output(results[n], argument, operands))
        streams = {operand.stream for operand in operands if isinstance(operand, View)}
        with module.gpu.active(), module.gpu.ordered_with(streams):
            self._run(module, operands)
        return results[0] if len(results) == 1 else tuple(results)

    def _output(
        self, value: object, argument: Argument, earlier: Sequence[View | Array]
    ) -> View | Array:
        others = dict(zip(self._labels, earlier, strict=False))
        view = arrays.view_of(value, argument, "output")
        if view is None:
            on_host = {name: o for name, o in others.items() if not isinstance(o, View)}
            return as_output(value, argument, on_host)
        if not view.writable:
            raise ArgumentError(f"output {argument.name!r} is read-only: pass a writable array")
        for name, other in others.items():
            if isinstance(other, View) and view.overlaps(other):
                raise ArgumentError(
                    f"output {argument.name!r} overlaps {name}: kernels do not work in place, "
                    "so give it its own array"
                )
        return view

    def _run(self, module: DeviceCode, operands: Sequence[View | Array]) -> None:
        gpu, count = module.gpu, len(self.function.inputs)
        pointers = [self._pointer(module, slot, operand) for slot, operand in enumerate(operands)]
        placed = list(zip(operands, pointers, strict=True))
        for operand, pointer in placed[:count]:
            if not isinstance(operand, View):
                gpu.upload(pointer, operand)
            elif pointer != operand.pointer:
                gpu.copy(pointer, operand.pointer, operand.size)
        if not all(isinstance(operand, View) for operand in operands[:count]):
            gpu.stream.synchronize()  # Pinned memory is read late, and the caller may change it.
        module.launch(pointers)
        for operand, pointer in placed[count:]:
            if not isinstance(operand, View):
                _download(gpu, operand, pointer)
            elif pointer != operand.pointer:
                gpu.copy(operand.pointer, pointer, operand.size)
        if module.met_bad_index():
            raise ArgumentError(BAD_INDEX_ADVICE)

    def _pointer(self, module: DeviceCode, slot: int, operand: View | Array) -> int:
        if isinstance(operand, View):
            if operand.size:
                module.gpu.require_own(operand.pointer, self._labels[slot])
            if operand.pointer % ALIGNMENT == 0:
                return operand.pointer
        if slot not in self._staging:
            self._staging[slot] = module.allocate(self._arguments[slot])
        return self._staging[slot]


def _download(gpu: Device, array: Array, pointer: int) -> None:
    buffer = plain(array)
    gpu.download(buffer, pointer)
    if not np.may_share_memory(array, buffer):
        array[...] = buffer

"""Other libraries' device arrays: where they lie, which stream fills them, and making more."""

from __future__ import annotations

import importlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda.device import device
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument

ALIGNMENT = 16  # Of every pointer that a kernel is given.
_LEGACY_STREAM = 1  # The default one, which is also what 0 means to the driver.


class View(NamedTuple):
    """A C-contiguous array in device memory."""

    pointer: int
    size: int  # In bytes
    stream: int
    writable: bool

    def overlaps(self, other: View) -> bool:
        end = min(self.pointer + self.size, other.pointer + other.size)
        return max(self.pointer, other.pointer) < end


def view_of(value: Any, argument: Argument, role: str) -> View | None:
    """None if `value` is not a device array. One that is must fit `argument`."""
    label = f"{role} {argument.name!r}"
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
        pointer, read_only = interface["data"]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{label} cannot be read as a device array: {error}") from error
    if dtype != argument.dtype:
        raise ArgumentError(
            f"{label} must have dtype {argument.dtype}, not {dtype}: "
            f"convert it, or compile the workload for {dtype}"
        )
    if shape != argument.shape:
        raise ArgumentError(f"{label} must have shape {argument.shape}, not {shape}")
    if interface.get("mask") is not None:
        raise ArgumentError(f"{label} is a masked array: fill it first")
    size = argument.nbytes
    for axis, stride in enumerate(interface.get("strides") or ()):
        if size and shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise ArgumentError(
                f"{label} is on the GPU but not C-contiguous: "
                "pass tensor.contiguous() or cupy.ascontiguousarray(array)"
            )
    if _is_from(value, "torch", "Tensor"):  # Its interface names no stream.
        stream = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
    else:  # pycuda's says None, yet works on the default stream.
        stream = interface.get("stream")
    return View(int(pointer or 0), size, int(stream or _LEGACY_STREAM), not read_only)


def empty_like(model: Any, argument: Argument) -> Any:
    """A device array from the library of `model`; failing that, from pycuda."""
    if _is_from(model, "torch", "Tensor"):
        return model.new_empty(argument.shape, dtype=getattr(sys.modules["torch"], argument.dtype))
    if _is_from(model, "cupy", "ndarray"):
        with model.device:
            return sys.modules["cupy"].empty(argument.shape, argument.dtype)
    with device().active():
        return importlib.import_module("pycuda.gpuarray").empty(argument.shape, argument.dtype)


def to_host(view: View, argument: Argument, role: str) -> Array:
    gpu, array = device(), np.empty(argument.shape, argument.dtype)
    with gpu.active(), gpu.ordered_with([view.stream]):
        if view.size:
            gpu.require_own(view.pointer, f"{role} {argument.name!r}")
        gpu.download(array, view.pointer)
    return array


def _is_from(value: object, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))

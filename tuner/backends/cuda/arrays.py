"""Other libraries' device arrays: where they lie, which stream fills them, and making more."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.backends.cuda.device import LEGACY_STREAM, Queue, device, require_first
from tuner.runtime.memory import Array, DeviceArray, Operand

ALIGNMENT = 16  # Of every pointer that a kernel is given.


def device_array(value: Any, label: str) -> DeviceArray | None:
    """None if `value` is not on a GPU."""
    if _is_from(value, "torch", "Tensor"):
        return _of_torch(value, label) if value.is_cuda else None
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        dtype, shape = _dtype_name(interface["typestr"]), tuple(interface["shape"])
        pointer, read_only = interface["data"]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{label} cannot be read as a device array: {error}") from error
    if interface.get("mask") is not None:
        raise ArgumentError(f"{label} is a masked array: fill it first")
    item = ITEM_BYTES.get(dtype, 0)
    if size := math.prod(shape) * item:
        for axis, stride in enumerate(interface.get("strides") or ()):
            if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * item:
                raise _scattered(label)
        device().require_own(int(pointer), label)
    stream = interface.get("stream") or LEGACY_STREAM  # pycuda names none, but uses this one.
    if hasattr(value, "block_until_ready"):  # JAX keeps its streams to itself.
        value.block_until_ready()
        stream = None
    return DeviceArray(value, int(pointer or 0), shape, dtype, size, stream, not read_only)


def queue_for(operands: Iterable[Operand], waits: bool = False) -> Queue:
    streams = dict.fromkeys([x.stream if isinstance(x, DeviceArray) else None for x in operands])
    return Queue(device(), [stream for stream in streams if stream], waits or None in streams)


def empty_like(model: DeviceArray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
    """An array from the library of `model`; failing that, from pycuda."""
    owner, stream, size = model.owner, model.stream, math.prod(shape) * ITEM_BYTES[dtype]
    if _is_from(owner, "torch", "Tensor"):
        made = owner.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
        return DeviceArray(made, made.data_ptr(), shape, dtype, size, stream)
    if _is_from(owner, "cupy", "ndarray"):
        with owner.device:
            made = sys.modules["cupy"].empty(shape, dtype)
        return DeviceArray(made, made.data.ptr, shape, dtype, size, stream)
    gpu, empty = device(), importlib.import_module("pycuda.gpuarray").empty
    if _is_from(owner, "pycuda.gpuarray", "GPUArray") and gpu.driver.Context.get_current():
        made = empty(shape, dtype, owner.allocator)
    else:
        with gpu.active():
            made = empty(shape, dtype)
    return DeviceArray(made, int(made.gpudata or 0), shape, dtype, size, LEGACY_STREAM)


def to_host(array: DeviceArray) -> Array:
    copy = np.empty(array.shape, array.dtype)
    with queue_for([array, copy]):
        device().download(copy, array.address)
    return copy


def _of_torch(tensor: Any, label: str) -> DeviceArray:
    """Its `__cuda_array_interface__` is slow, names no stream, and refuses a parameter."""
    torch = sys.modules["torch"]
    require_first(tensor.get_device(), label)
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        raise _scattered(label)
    stream = torch._C._cuda_getCurrentRawStream(0) or LEGACY_STREAM
    shape, dtype = tuple(tensor.shape), _torch_name(tensor.dtype)
    return DeviceArray(tensor, tensor.data_ptr(), shape, dtype, tensor.nbytes, stream)


@functools.cache
def _torch_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _dtype_name(typestr: str) -> str:
    """The interface has no name for bfloat16, and libraries call it two bytes of nothing."""
    dtype = np.dtype(typestr)
    return "bfloat16" if dtype == "V2" else dtype.name if dtype.isnative else typestr


def _scattered(label: str) -> ArgumentError:
    return ArgumentError(
        f"{label} is on the GPU but not C-contiguous: "
        "pass tensor.contiguous() or cupy.ascontiguousarray(array)"
    )


def _is_from(value: object, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))

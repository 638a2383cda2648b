"""Copies, reads and times with the arrays of whatever library a user's kernel takes."""

from __future__ import annotations

import importlib
import sys
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tuner.runtime.memory import Array


def is_array(value: object) -> bool:
    return (
        hasattr(value, "shape")
        and hasattr(value, "dtype")
        and not isinstance(value, np.generic | type | types.ModuleType)
    )


def is_on_gpu(array: Any) -> bool:
    return bool(
        getattr(array, "is_cuda", None)
        or (not _is_torch(array) and hasattr(array, "__cuda_array_interface__"))
    )


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def layout(array: Any) -> tuple[int, ...] | None:
    """Its strides, in elements. None is plain row-major order."""
    if _is_torch(array):
        return None if array.is_contiguous() else tuple(array.stride())
    if getattr(getattr(array, "flags", None), "c_contiguous", False):
        return None
    strides = getattr(array, "strides", None)
    return tuple(n // (array.dtype.itemsize or 1) for n in strides) if strides else None


def copied(array: Any, memory: dict[object, Any]) -> Any:
    """A copy with the same strides. Those made with one `memory` overlap as their sources do."""
    if isinstance(array, np.ndarray):
        return _numpy_copy(array, memory)
    if not _is_torch(array):
        return _other_copy(array)
    storage = array.untyped_storage()
    if (key := ("storage", storage.data_ptr())) not in memory:
        memory[key] = storage.clone()
    view = array.detach().new_empty(0)
    return view.set_(memory[key], array.storage_offset(), array.shape, array.stride())


def on_host(value: Any) -> Array:
    """A NumPy copy, from whichever library and device."""
    if _is_torch(value):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return np.array(value.float().numpy(), "bfloat16")
        is_tiny_float = value.is_floating_point() and value.element_size() == 1
        return np.array((value.half() if is_tiny_float else value).numpy(force=True))
    if is_on_gpu(value):
        return np.array(value.get() if hasattr(value, "get") else value.copy_to_host())
    return np.array(value.toarray() if hasattr(value, "toarray") else value)  # SciPy's are sparse.


def assign(array: Any, content: Array) -> None:
    """Overwrite the array's contents, on the host or a device."""
    if _is_torch(array):
        plain = content.astype("float32" if content.dtype.name == "bfloat16" else content.dtype)
        array.copy_(sys.modules["torch"].from_numpy(plain))
    elif is_on_gpu(array):
        (array.set if hasattr(array, "set") else array.copy_to_device)(content)
    else:
        array[...] = content


def stopwatch(arrays: list[Any]) -> Callable[[Callable[[], object]], float]:
    """A function that gives the seconds of some work: between two events, if it is a GPU's."""
    array = next(filter(is_on_gpu, arrays), None)

    def on_the_host(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        for result in leaves(work()):
            if hasattr(result, "block_until_ready"):  # JAX
                result.block_until_ready()
        return time.perf_counter() - start

    if array is None or (library := type(array).__module__.partition(".")[0]) not in _EVENTS:
        return on_the_host
    module, make, between = _EVENTS[library]
    cuda = importlib.import_module(module)

    def between_events(work: Callable[[], object]) -> float:
        start, end = make(cuda), make(cuda)
        start.record()
        work()
        end.record()
        end.synchronize()
        return max(float(between(cuda, start, end)) * 1e-3, 1e-9)

    return between_events


# For each library: its module, a new event, and the milliseconds between two.
_EVENTS: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any, Any], Any]]] = {
    "torch": (
        "torch.cuda",
        lambda m: m.Event(enable_timing=True),
        lambda m, a, b: a.elapsed_time(b),
    ),
    "numba": ("numba.cuda", lambda m: m.event(), lambda m, a, b: a.elapsed_time(b)),
    "cupy": ("cupy.cuda", lambda m: m.Event(), lambda m, a, b: m.get_elapsed_time(a, b)),
    "pycuda": ("pycuda.driver", lambda m: m.Event(), lambda m, a, b: a.time_till(b)),
}


def _is_torch(value: object) -> bool:
    return hasattr(value, "untyped_storage")


def _numpy_copy(array: Array, memory: dict[object, Any]) -> Array:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_dense = whole.flags.c_contiguous or whole.flags.f_contiguous
    if not is_dense or not array.size or array.dtype.hasobject:
        return array.copy(order="K")
    if (key := ("base", id(whole))) not in memory:
        memory[key] = whole.copy(order="K").ravel(order="K")
    offset = array.ctypes.data - whole.ctypes.data
    view: Array = np.ndarray(
        array.shape, array.dtype, memory[key].view("uint8"), offset, array.strides
    )
    return view


def _other_copy(array: Any) -> Any:
    if hasattr(array, "copy"):
        return array.copy()
    twin = importlib.import_module("numba.cuda").device_array_like(array)
    twin.copy_to_device(array)
    return twin

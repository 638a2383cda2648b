"""The calls that the native entry declines: converted where possible, else explained."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from registry.errors import ArgumentError
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.outputs import new_output
from tuner.runtime.program import Argument, Function

_DLPACK_HOST_DEVICES = (1, 3)  # Ordinary memory, and memory pinned for CUDA
_OVERLAP_EFFORT = 100_000

_Operand = TypeVar("_Operand", Array, DeviceArray)


def convert_and_call(
    function: Function, native: Callable[..., Any], /, *args: object, **keywords: object
) -> Any:
    """Check everything, then run `native` on arrays of the only kind that it takes."""
    out = keywords.pop("out", None)
    read = {
        f"input {argument.name!r}": as_array(value, argument, "input")
        for argument, value in zip(
            function.inputs, ordered_inputs(function, args, keywords), strict=True
        )
    }
    given = given_outputs(function, out)
    written: list[Array] = []
    seen = dict(read)
    updated = {output: list(read)[position] for output, position in function.in_place}
    for position, (argument, value) in enumerate(zip(function.outputs, given, strict=True)):
        if value is None:
            written.append(new_output(argument.shape, argument.dtype))
        else:
            own = updated.get(position)
            is_own = own and _is_same(as_array(value, argument, "output"), read[own])
            others = {name: x for name, x in seen.items() if not (is_own and name == own)}
            written.append(as_host_output(value, argument, others))
            seen[f"output {argument.name!r}"] = written[-1]

    buffers = tuple(plain(array) for array in written)
    native(*map(readable, read.values()), out=buffers[0] if len(buffers) == 1 else buffers)
    for array, buffer in zip(written, buffers, strict=True):
        if not np.may_share_memory(array, buffer):
            array[...] = buffer
    results = [new if old is None else old for old, new in zip(given, written, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def as_array(value: object, argument: Argument, role: str) -> Array:
    """A view of `value`, which must have the dtype and shape of `argument` but any layout."""
    return fitting(typed_array(value, argument, role), argument, role)


def as_input(value: object, argument: Argument) -> Operand:
    if isinstance(value, DeviceArray):
        return fitting(value, argument, "input")
    return as_array(value, argument, "input")


def fitting(array: _Operand, argument: Argument, role: str) -> _Operand:
    if isinstance(array, DeviceArray) and array.dtype != argument.dtype:
        raise _wrong_dtype(f"{role} {argument.name!r}", argument, array.dtype)
    if array.shape != argument.shape:
        raise ArgumentError(
            f"{role} {argument.name!r} must have shape {argument.shape}, not {array.shape}"
        )
    return array


def typed_array(value: object, argument: Argument, role: str) -> Array:
    """A view of `value`, which must have the dtype of `argument`."""
    label = f"{role} {argument.name!r}"
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise ArgumentError(f"{label} is a masked array: pass .filled(value) instead")
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = _from_dlpack(value, label)
    else:
        raise ArgumentError(
            f"{label} must be a NumPy array or a DLPack tensor ({_describe(argument)}), "
            f"not {type(value).__name__}"
        )
    if array.dtype.name != argument.dtype:
        raise _wrong_dtype(label, argument, array.dtype.name)
    return array


def _wrong_dtype(label: str, argument: Argument, given: str) -> ArgumentError:
    return ArgumentError(
        f"{label} must have dtype {argument.dtype}, not {given}: "
        f"convert it, or compile the workload for {given}"
    )


def readable(array: Array) -> Array:
    """The same values, C-contiguous and in native byte order; a view if possible."""
    dtype = np.dtype(array.dtype.name)
    # The entry knows a dtype by its address, and unpickling makes equal ones elsewhere.
    return array.astype(dtype, order="C", copy=False).view(dtype)


def plain(array: Array) -> Array:
    """As `readable`, and aligned."""
    array = readable(array)
    return array if array.flags.aligned else array.copy()


def signature(arguments: Sequence[Argument]) -> str:
    return ", ".join(f"{argument.name}: {_describe(argument)}" for argument in arguments)


def _describe(argument: Argument) -> str:
    return f"{argument.dtype}[{','.join(map(str, argument.shape))}]"


def ordered_inputs(
    function: Function, args: Sequence[object], keywords: Mapping[str, object]
) -> list[object]:
    names = [argument.name for argument in function.inputs]
    takes = f"the kernel takes ({signature(function.inputs)})"
    if len(args) > len(names):
        raise ArgumentError(
            f"got {len(args)} inputs, but {takes}. Outputs go in out=, "
            "and constants that were given to compile are not passed again."
        )
    for name in keywords:
        if name not in names:
            raise ArgumentError(f"there is no input {name!r}: {takes}")
        if name in names[: len(args)]:
            raise ArgumentError(f"input {name!r} is given twice, by position and by name")
    if missing := [name for name in names[len(args) :] if name not in keywords]:
        raise ArgumentError(f"missing input {', '.join(map(repr, missing))}: {takes}")
    return [*args, *(keywords[name] for name in names[len(args) :])]


def given_outputs(function: Function, out: object) -> Sequence[object]:
    if out is None:
        return [None] * len(function.outputs)
    given = out if isinstance(out, tuple | list) else [out]
    if len(given) != len(function.outputs):
        raise ArgumentError(
            f"out= must hold one array for each output ({signature(function.outputs)}), "
            f"but it holds {len(given)}"
        )
    return given


def as_output(value: object, argument: Argument, others: Mapping[str, Operand]) -> Operand:
    if not isinstance(value, DeviceArray):
        on_host = {name: x for name, x in others.items() if not isinstance(x, DeviceArray)}
        return as_host_output(value, argument, on_host)
    if not fitting(value, argument, "output").writable:
        raise ArgumentError(f"output {argument.name!r} is read-only: pass a writable array as out=")
    for name, other in others.items():
        if isinstance(other, DeviceArray) and value.overlaps(other):
            raise _in_place(argument, name)
    return value


def as_host_output(value: object, argument: Argument, others: Mapping[str, Array]) -> Array:
    array = as_array(value, argument, "output")
    label = f"output {argument.name!r}"
    if not array.flags.writeable and _is_unversioned(value):
        place = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=place, owner=array))
    repeats = array.size and any(
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
    )
    if repeats or isinstance(value, np.generic) or not array.flags.writeable:
        raise ArgumentError(f"{label} is read-only or broadcast: pass a writable array as out=")
    for name, other in others.items():
        if _overlap(array, other):
            raise _in_place(argument, name)
    return array


def _is_same(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides)


def _in_place(output: Argument, other: str) -> ArgumentError:
    return ArgumentError(
        f"output {output.name!r} overlaps {other}: kernels do not work in place, "
        "so give it its own array"
    )


def _is_unversioned(tensor: Any) -> bool:
    """Before 1.0 DLPack had no flag for read-only tensors, so NumPy takes them all for such."""
    if isinstance(tensor, np.ndarray | np.generic):
        return False
    try:
        return "dltensor_versioned" not in repr(tensor.__dlpack__(max_version=(1, 0)))
    except TypeError:
        return True


def _overlap(a: Array, b: Array) -> bool:
    effort: Any = _OVERLAP_EFFORT  # Some versions of NumPy's stubs allow only -1 and 0.
    try:
        return bool(np.shares_memory(a, b, max_work=effort))
    except np.exceptions.TooHardError:
        return True


def _from_dlpack(tensor: Any, label: str) -> Array:
    try:
        if tensor.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
            return np.from_dlpack(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{label} cannot be read through DLPack: {error}") from error
    raise ArgumentError(f"{label} is on another device: move it to the CPU first")

"""A compiled function as a Python builtin, through the generic entry in entry.ll.

Each function is `i32 @symbol(ptr %args, ptr %workspace, ptr %parallel_for)`:

- `args` holds its pointers. Arrays are C-contiguous. A written one is aligned to its element, and
  overlaps no other, unless the two are one array and a pair of `in_place`.
- `workspace` is 64-byte aligned, holds anything, and belongs to this call alone.
- `parallel_for` is `void (ptr task, ptr closure, i64 count, i64 threads)`. It covers `0..count`
  with calls of `void task(ptr closure, i64 begin, i64 end, i64 worker)`, where `worker` is below
  `threads` and no two running calls of one region share it.
- The result is 0, or `BAD_INDEX`. The code names no outside symbol but C's memory and maths
  functions.

The entry reads NumPy's array structure and calls its C API, both fixed within an ABI version.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any, NoReturn

import numpy as np

from registry.errors import ArgumentError, TargetError
from tuner.runtime import jit, outputs, pool, tape
from tuner.runtime.arguments import convert_and_call
from tuner.runtime.memory import HUGE_PAGE, Array
from tuner.runtime.program import BAD_INDEX, BAD_INDEX_ADVICE, Function

RETAINED_WORKSPACE_BYTES = 128 << 20
ALIGNED_OUTPUT_BYTES = 8 << 10  # Below this, aligning an output costs more than it saves.

_NUMPY_ABI = 2
_ABI_VERSION, _NEW_FROM_DESCR, _SET_BASE_OBJECT = 0, 94, 282  # Places in NumPy's API table
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x2
_OUT = sys.intern("out")
_LARGEST = 1 << 62  # Sizes are cut to this, which no allocation reaches, so that they never wrap.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_callable(
    library: jit.Library, function: Function, bound: Sequence[Array]
) -> Callable[..., Any]:
    """The native entry of `function`, with the Python conversions behind it."""
    # Two entries, so that nothing refers to itself and constants are freed with their kernel.
    converted = _bind(library, function, bound, _declined, [n for _, n in function.in_place])
    return _bind(library, function, bound, functools.partial(convert_and_call, function, converted))


def _declined(*args: object, **keywords: object) -> NoReturn:
    raise ArgumentError("an array changed while it was being passed to the kernel")


def _failed(status: int) -> NoReturn:
    if status == BAD_INDEX:
        raise ArgumentError(BAD_INDEX_ADVICE)
    raise RuntimeError(f"the kernel returned the unknown status {status}")


def _bind(
    library: jit.Library,
    function: Function,
    bound: Sequence[Array],
    fallback: Callable[..., Any],
    updated: Sequence[int] = (),
) -> Callable[..., Any]:
    """`function` as `f(*inputs, out=...)`, which keeps `library` and `bound` alive.

    It runs on plain, C-contiguous NumPy arrays of the right dtype and shape. Any other
    call goes to `fallback` with nothing touched. Outputs may overlap the `updated` inputs.
    """
    pool.parallel_for()  # Lets the pool catch up with the process's affinity.
    passed = (*function.inputs, *function.outputs)
    dtypes = [np.dtype(argument.dtype) for argument in passed]
    shapes = [np.array(argument.shape, np.int64) for argument in passed]
    plan = [library.address(function.symbol), len(function.inputs), len(function.outputs)]
    plan += [len(bound), min(function.workspace_bytes, _LARGEST)]
    for n, (argument, dtype, shape) in enumerate(zip(passed, dtypes, shapes, strict=True)):
        size = 0 if n in updated else min(math.prod(argument.shape) * dtype.itemsize, _LARGEST)
        plan += [id(dtype), len(shape), size, shape.ctypes.data]
    for array in bound:
        plan += [0, 0, 0, array.ctypes.data]
    return builtin("call", plan, fallback, _failed, (library, dtypes, shapes, tuple(bound)))


def builtin(symbol: str, words: Sequence[int], *objects: object) -> Callable[..., Any]:
    """A native function whose `self` is a tuple of the words, as bytes, and the objects."""
    state = np.array(words, np.uint64).tobytes(), *objects
    function: Callable[..., Any] = _new_builtin(_method(symbol), state, None)
    return function


def address(symbol: str) -> int:
    """That of a function in the entry's IR."""
    return _library().address(symbol)


def source() -> str:
    """The entry's IR, which is the same in every process."""
    names = "entry.ll", "model_entry.ll", "host.ll"
    parts = (Path(__file__).with_name(name).read_text() for name in names)
    return Template("".join(parts)).substitute(
        type_offset=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
        readable=_CONTIGUOUS,
        writable=_CONTIGUOUS | _ALIGNED | _WRITEABLE,
        retained_bytes=RETAINED_WORKSPACE_BYTES,
        aligned_from_bytes=ALIGNED_OUTPUT_BYTES,
        recycled_from_bytes=outputs.RECYCLED_FROM_BYTES,
        huge_page=HUGE_PAGE,
        half_huge_page=HUGE_PAGE // 2,
    )


def _addresses() -> dict[str, int]:
    api = _numpy_api()
    return {
        "python.ndarray": id(np.ndarray),
        "python.tuple": id(tuple),
        "python.memory_error": id(MemoryError),
        "python.lend": id(outputs.lend),
        "python.reallocate": id(outputs.reallocate),
        "python.none": id(None),
        "python.out": id(_OUT),
        "python.uint8": id(np.dtype("uint8")),
        "numpy.new_from_descr": api[_NEW_FROM_DESCR],
        "numpy.set_base_object": api[_SET_BASE_OBJECT],
        **pool.symbols(),
        "tape.run": tape.address(),
    }


def _numpy_api() -> Any:
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    api = ctypes.cast(_open_capsule(capsule, None), ctypes.POINTER(ctypes.c_void_p))
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(api[_ABI_VERSION])() >> 24 != _NUMPY_ABI:
        raise TargetError(f"kernels cannot take arrays of NumPy {np.__version__}: install NumPy 2")
    return api


@functools.cache
def _library() -> jit.Library:
    library = jit.load_forever(source(), _addresses())
    if ctypes.CFUNCTYPE(ctypes.c_int)(library.address("start"))():
        raise MemoryError("this process has no thread-local key left for kernels' workspaces")
    return library


@functools.cache
def _method(symbol: str) -> _MethodDef:
    method = _MethodDef(b"kernel", address(symbol), _METH_FASTCALL | _METH_KEYWORDS, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # Builtins point at it until exit.
    return method

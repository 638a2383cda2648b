"""Whether a kernel's outputs match the reference, and if not, where."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from ml_dtypes import finfo

from registry.workload import Workload
from registry.workload.scalar.dtypes import DTYPES, is_float, is_half
from tuner.reference.interpreter import Array, nodes_of
from tuner.reference.rounding import is_step

Outputs: TypeAlias = Array | Sequence[Array]

TOLERANCES = {name: dtype.tolerance for name, dtype in DTYPES.items() if dtype.tolerance}
_CHUNK = 2**16  # Elements compared at a time, so that the temporaries stay in the cache.


class Expected:
    """Reference outputs, with what every comparison needs from them worked out once.

    `bounds` has for each output the further error to allow in each element.
    """

    def __init__(self, outputs: Outputs, bounds: Sequence[Array] = ()) -> None:
        self.arrays, self.bounds = _arrays(outputs), bounds
        self.scales = [_scales(array) for array in self.arrays]


def tolerance_for(workload: Workload) -> float:
    """That of the narrowest float in the workload: a float64 result may come through float32.

    One of 16 bits counts only if something that was computed is rounded to it.
    """
    rounded = (x for x in nodes_of(workload) if not is_half(x.dtype) or is_step(x))
    return max((TOLERANCES.get(node.dtype, 0.0) for node in rounded), default=0.0)


def mismatch(
    actual: Outputs, expected: Outputs | Expected, tolerance: float | None = None
) -> str | None:
    """None if the outputs match; otherwise a sentence on the first element that does not.

    Integers must be equal. Floats may be off by `tolerance` times the largest finite magnitude
    in that expected output, and must be NaN or infinite exactly where it is. The default
    tolerance goes by the actual output's type.
    """
    reference = expected if isinstance(expected, Expected) else Expected(expected)
    outputs = _arrays(actual)
    if len(outputs) != len(reference.arrays):
        return f"there are {len(outputs)} outputs instead of {len(reference.arrays)}"
    for position, got in enumerate(outputs):
        bound = reference.bounds[position] if reference.bounds else None
        want, scales = reference.arrays[position], reference.scales[position]
        fault = _fault(got, want, scales, tolerance, bound)
        if fault is not None:
            return f"output {position} {fault}"
    return None


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """The root mean square distance of the floats among them, relative to those expected."""
    off = size = 0.0
    for got, want in zip(_arrays(actual), _arrays(expected), strict=True):
        if is_float(want.dtype.name):
            finite = np.isfinite(want := want.astype(np.float64))
            off += float(np.square(got[finite].astype(np.float64) - want[finite]).sum())
            size += float(np.square(want[finite]).sum())
    return math.sqrt(off / size) if size else math.sqrt(off)


def output_error(got: Array, want: Array) -> float:
    """For floats their `relative_error`, and for integers the share that differs."""
    if got.shape != want.shape:
        return math.inf
    if is_float(want.dtype.name):
        return relative_error([got], [want])
    return np.count_nonzero(got != want) / (want.size or 1)


def _fault(
    got: Array, want: Array, scales: dict[str, float], tolerance: float | None, bound: Array | None
) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)} instead of {list(want.shape)}"
    floats = is_float(got.dtype.name)
    if floats != is_float(want.dtype.name):
        return f"is {got.dtype}, but {want.dtype} is expected"
    allowed = 0.0
    if floats:
        relative = TOLERANCES[got.dtype.name] if tolerance is None else tolerance
        allowed = relative * scales[got.dtype.name] + float(finfo(got.dtype).tiny)
    flat_got, flat_want = got.reshape(-1), want.reshape(-1)
    for start in range(0, got.size, _CHUNK):
        a, b = flat_got[start : start + _CHUNK], flat_want[start : start + _CHUNK]
        limit = allowed if bound is None else allowed + bound.reshape(-1)[start : start + _CHUNK]
        right = (_close(a, b, limit) if floats else a == b) | (limit == np.inf)
        if not right.all():
            first = int(right.argmin())
            where = [int(n) for n in np.unravel_index(start + first, got.shape)]
            margin = f" ± {np.broadcast_to(limit, a.shape)[first]:.2g}" if floats else ""
            return f"has {a[first]!s} at {where} instead of {b[first]!s}{margin}"
    return None


def _close(got: Array, want: Array, allowed: float | Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        error = got - want.astype(np.float64, copy=False)
        close: Array = np.abs(error, out=error) <= allowed
        if not close.all():
            # Rounding makes infinite what is too large for the output's type.
            close |= (got == want.astype(got.dtype)) | (np.isnan(got) & np.isnan(want))
    return close


def _scales(array: Array) -> dict[str, float]:
    """For each float type, the largest magnitude in `array` that is finite in that type."""
    if not is_float(array.dtype.name):
        return {}
    sizes = np.abs(array.astype(np.float64, copy=False))
    return {
        t: float(sizes.max(initial=0.0, where=sizes <= float(finfo(t).max))) for t in TOLERANCES
    }


def _arrays(outputs: Outputs) -> list[Array]:
    return [np.asarray(a) for a in (outputs if isinstance(outputs, Sequence) else [outputs])]

"""Element types that no kernel computes in: floats of 8 bits or fewer, and integers of 4 or 2.

Inside a graph their values are held in a wider type, which has each of them exactly. At a model's
inputs and outputs an element is a byte with its code, as in the arrays of `ml_dtypes`.
"""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import SMALL_TYPES, is_float
from registry.workload.scalar.value import Value
from tuner.graph.data import Data, as_view, dtype_of
from tuner.graph.pointwise import cast, pointwise
from tuner.graph.tensors import Alias, storage, weight_of
from tuner.graph.view import View
from tuner.runtime.memory import Array

Direction: TypeAlias = Literal["up", "down", "nearest"]

_POWERS = "float8_e8m0fnu"  # It has powers of two alone, and no sign.


@functools.cache
def values_of(dtype: str) -> Array:
    """By their codes, in the type that holds them."""
    codes = np.arange(256, dtype=np.uint8) & (1 << SMALL_TYPES[dtype].bits) - 1
    return codes.view(dtype).astype(SMALL_TYPES[dtype].held_in)


def reinterpreted(x: View, dtype: str) -> View:
    """The same memory, with another type of the same size."""
    return View.of(Alias("", x.shape, dtype, of=storage(x.stored())))


def from_bytes(x: View) -> View:
    """The values of an input. One of any other type stays as it is."""
    return _decoded(reinterpreted(x, "uint8"), x.dtype) if x.dtype in SMALL_TYPES else x


def codes_of(x: Data, dtype: str, saturates: bool = False, direction: Direction = "up") -> View:
    """Integers wrap. Floats go to the nearest, with halves to even, and powers of two in that
    `direction`. What is too large becomes the largest if it `saturates`, or else is infinite, or
    NaN where the type has no infinity."""
    bits, held_in = SMALL_TYPES[dtype]
    if not is_float(held_in):
        return pointwise(
            lambda v: te.cast(te.cast(v, "int64") & (1 << bits) - 1, "uint8"), x, name="encode"
        )
    x = x if dtype_of(x) == "float64" else cast(x, "float32")
    sizes = np.unique(abs(values_of(dtype)[np.isfinite(values_of(dtype))]))
    starts = weight_of(_starts(sizes, direction if dtype == _POWERS else None, dtype_of(x)))
    with np.errstate(invalid="ignore", over="ignore"):
        nan, infinite, minus_zero = np.array([np.nan, np.inf, -0.0]).astype(dtype).view(np.uint8)

    def element(v: Value) -> Value:
        code = te.cast(0, "int32")
        for step in (1 << n for n in reversed(range(len(sizes).bit_length()))):
            code += te.where(abs(v) >= starts[code + (step - 1)], step, 0)
        code = te.where(code == len(sizes), len(sizes) - 1 if saturates else int(infinite), code)
        if dtype != _POWERS:
            has_sign = (v < 0) | (1 / v < 0) if minus_zero else (v < 0) & (code != 0)
            code = te.where(has_sign, code | 1 << bits - 1, code)
        elif not saturates:
            code = te.where(v < float(sizes[0]), int(nan), code)
        return te.cast(te.where(v != v, int(nan), code), "uint8")

    return pointwise(element, x, name="encode")


def rounded(x: Data, dtype: str, saturates: bool, direction: Direction = "up") -> View:
    """As `codes_of`, but the values."""
    return _decoded(codes_of(x, dtype, saturates, direction), dtype)


def clipped(x: View, dtype: str) -> View:
    """To the range of a small integer."""
    ends = ml_dtypes.iinfo(dtype)
    return pointwise(lambda v: te.minimum(te.maximum(v, ends.min), ends.max), x, name="clip")


def _decoded(codes: View, dtype: str) -> View:
    table = as_view(values_of(dtype)).base
    return pointwise(lambda code: table[code], codes, name="decode")


def _starts(sizes: Array, direction: Direction | None, dtype: str) -> Array:
    """The least magnitude that gets each code from 1 on, and then the least that is too large.
    NaNs follow, which no magnitude reaches."""
    lower = sizes.astype(np.float64)
    upper = np.append(lower[1:], 2 * lower[-1] - lower[-2])
    edges = {"up": lower, "down": upper}.get(str(direction), (lower + upper) / 2).copy()
    excluded = np.arange(len(sizes)) % 2 == 0 if direction is None else direction == "up"
    if direction is not None:
        edges[-1], excluded = lower[-1], excluded | (lower == lower[-1])
    starts = edges.astype(dtype)
    starts = np.where(excluded, np.nextafter(starts, np.array(np.inf, dtype)), starts)
    return np.pad(starts, (0, 256 - len(starts)), constant_values=np.nan)

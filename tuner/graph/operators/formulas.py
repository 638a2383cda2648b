"""Functions of single elements that are made of several of `te`'s."""

from __future__ import annotations

import math

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.value import Operand, Value

_BITS = 6  # Any larger exponent overflows an integer, unless the base is 0 or ±1.
_TINY = 2.0**-54  # Adding it to 1 changes no float.
_ROOT_3 = math.sqrt(3)


def softplus(x: Value) -> Value:
    return te.maximum(x, 0) + _log_one_plus(te.exp(-abs(x)))


def _log_one_plus(x: Value) -> Value:
    """For a finite x. The ratio makes up for the digits that adding 1 has lost."""
    near_one = x + 1
    return te.where(near_one == 1, x, te.log(near_one) * (x / (near_one - 1)))


def log1p(x: Value) -> Value:
    return te.where(x == math.inf, x, _log_one_plus(x))


def exp_less_one(x: Value) -> Value:
    """For x below 1. Subtracting 1 from exp(x) would leave no digits near 0."""
    half = te.tanh(x * 0.5)
    return half * 2 / (1 - half)


def expm1(x: Value) -> Value:
    return te.where(abs(x) < _TINY, x, te.where(x < 1, exp_less_one(x), te.exp(x) - 1))


def _odd(x: Value, of_size: Value) -> Value:
    """An odd function that starts as x does, from its value at |x|."""
    return te.where(abs(x) < _TINY, x, te.where(x < 0, -of_size, of_size))


def atan(x: Value) -> Value:
    """Two identities bring the argument below tan(15°), where the series is short."""
    is_steep = abs(x) > 1
    slope = te.where(is_steep, 1 / abs(x), abs(x))
    is_turned = slope > 2 - _ROOT_3
    t = te.where(is_turned, (slope * _ROOT_3 - 1) / (slope + _ROOT_3), slope)
    series = te.cast(0, x.dtype)
    for n in range(13 if x.dtype == "float64" else 6, 0, -1):
        series = (series + (-1) ** n / (2 * n + 1)) * (t * t)
    small = t + t * series
    angle = te.where(is_turned, small + math.pi / 6, small)
    return _odd(x, te.where(is_steep, math.pi / 2 - angle, angle))


def asin(x: Value) -> Value:
    return atan(x / te.sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan(te.sqrt((1 - x) / (1 + x))) * 2


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little further than exp is."""
    root = te.exp(abs(x) * 0.5)
    return root * 0.5 * root


def cosh(x: Value) -> Value:
    return _half_exp(x) + 0.25 / _half_exp(x)


def sinh(x: Value) -> Value:
    rise = exp_less_one(abs(x))
    near_zero = (rise + rise / (rise + 1)) * 0.5
    return _odd(x, te.where(abs(x) < 1, near_zero, _half_exp(x) - 0.25 / _half_exp(x)))


def asinh(x: Value) -> Value:
    moderate = _log_one_plus(abs(x) + x * x / (te.sqrt(x * x + 1) + 1))
    return _odd(x, te.where(abs(x) > 1 / _TINY, te.log(abs(x)) + math.log(2), moderate))


def acosh(x: Value) -> Value:
    moderate = _log_one_plus(x - 1 + te.sqrt(x - 1) * te.sqrt(x + 1))
    return te.where(x > 1 / _TINY, te.log(x) + math.log(2), moderate)


def atanh(x: Value) -> Value:
    return _odd(x, log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return te.minimum(te.maximum(x * alpha + beta, 0), 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def mish(x: Value) -> Value:
    return x * te.tanh(softplus(x))


def leaky_relu(x: Value, slope: Operand) -> Value:
    return te.where(x < 0, x * slope, x)


def tanh_gelu(x: Value) -> Value:
    return x * 0.5 * (te.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sign(x: Value) -> Value:
    return te.where(x > 0, 1, te.where(x < 0, te.cast(-1, x.dtype), x))


def truncated_div(a: Value, b: Value) -> Value:
    """Integer division toward zero."""
    return a // b + te.cast((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    if is_float(a.dtype):
        return te.where(a < 0, -(-a % abs(b)), a % abs(b))
    return a - truncated_div(a, b) * b


def power(x: Value, y: Value, known: object) -> Value:
    """As C's `pow`, and exact for a whole result. `known` is the exponent, if it is a constant."""
    if isinstance(known, int | float):
        if known in range(1, 17):
            return x ** int(known)
        if known in (0.5, -0.5) and is_float(x.dtype):
            return te.sqrt(x) if known > 0 else 1 / te.sqrt(x)
    if not is_float(x.dtype) and not is_float(y.dtype):
        return _of_integers(x, y)
    exponent = te.cast(y, "float64")
    real, whole = _of_reals(te.cast(x, "float64"), exponent, y), te.floor(exponent) == exponent
    if x.dtype == "float32":  # Rounding to it takes care of the last digits.
        return te.cast(real, x.dtype)
    if x.dtype == "float64":
        product = _by_squaring(x, te.cast(abs(exponent), "int64"))
        exact = whole & (abs(exponent) < 1 << _BITS) & (abs(real) < 1e300) & (abs(real) > 1e-300)
        root = te.where((exponent == 0.5) & (x > 0), te.sqrt(x), real)
        return te.where(exact, te.where(exponent < 0, 1 / product, product), root)
    # The nudge keeps a whole result from being truncated to the number below it.
    rounded = te.cast(real * (1 + 1e-14), x.dtype)
    return te.where(
        whole & (abs(exponent) < 2.0**62), _of_integers(x, te.cast(y, "int64")), rounded
    )


def _of_reals(x: Value, y: Value, given: Value) -> Value:
    size = te.where((y == 0) | (abs(x) == 1), 1, te.exp(y * te.log(abs(x))))
    odd = y - te.floor(y * 0.5) * 2 == 1 if is_float(given.dtype) else given % 2 == 1
    undefined = (x < 0) & (x > -math.inf) & (te.floor(y) != y)
    return te.where(undefined, math.nan, te.where(odd & ((x < 0) | (1 / x < 0)), -size, size))


def _of_integers(x: Value, y: Value) -> Value:
    """A negative exponent gives a fraction, which is truncated, unless the base is ±1."""
    count = te.cast(y, "int64")
    usual = (count >= 0) & (count < 1 << _BITS)
    product = _by_squaring(x, te.where(usual, count, count % 2 + 2))
    return te.where(usual | (x == 1) | (x == -1), product, 0)


def _by_squaring(x: Value, count: Value) -> Value:
    product = te.cast(1, x.dtype)
    for bit in range(_BITS):
        product, x = product * te.where(count // (1 << bit) % 2 == 1, x, 1), x * x
    return product

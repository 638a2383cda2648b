"""Every operator of `te` and `ops`, beside what NumPy makes of the same edge values."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from registry import ops, te
from registry.workload.scalar.dtypes import DTYPES as ALL_DTYPES, is_float, is_half

UNSIGNED = ("uint16", "uint32", "uint64")  # They share their code with `uint8`.
DTYPES = tuple(name for name in ALL_DTYPES if not is_half(name) and name not in UNSIGNED)
HALVES = tuple(filter(is_half, ALL_DTYPES))


class Row(NamedTuple):
    """`ours` maps tensors to a tensor, and `numpy` arrays to an array.

    A float may be off by `roundings` epsilons of its own size, or of `scale(*arrays)` where the
    formula cancels. With none it must be equal, and a zero must have its sign if `signed`.
    """

    name: str
    ours: Callable
    numpy: Callable
    roundings: int = 0
    scale: Callable | None = None
    signed: bool = True


@np.errstate(over="ignore")
def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if not is_float(dtype):
        info = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 41, 127, 128, 255, 2**24 + 1, 2**31, 2**53 + 1, info.max - 1]
        values = {info.min, info.min + 1, info.max, *sizes, *(-size for size in sizes)}
        return np.array(sorted(v for v in values if info.min <= v <= info.max), dtype)
    info = ml_dtypes.finfo(dtype)
    small = [0, info.smallest_subnormal, info.tiny / 2, info.tiny, 1e-20, info.eps, 0.1]
    halves = [np.nextafter(info.dtype.type(0.5), 0), 0.5, 1, 1.5, 2.5, 127.5, 255.5, 2**23 - 0.5]
    powers = [3, 5, 9, 41, 88.7, 89, 100, 104, 709.7, 710, 740]
    large = [2**15, 2**31, 2**52 + 1, 2**63, 1e30, info.max / 2, info.max, math.inf]
    sizes = np.array([*small, *halves, *powers, *large], "float64").astype(dtype)
    return np.concatenate([sizes, -sizes, np.array([math.nan], dtype)])


def pairs(a, b):
    return [grid.ravel() for grid in np.meshgrid(edges(a), edges(b))]


def _each(function):
    return lambda *xs: te.compute(xs[0].shape, lambda i: function(*(x[i] for x in xs)))


def _same(name, function, **options):
    return Row(name, _each(function), function, **options)


def _floating(x):
    """NumPy would give narrow integers a `float16`."""
    return x.astype(np.promote_types(x.dtype, "float32"))


def _precisely(function):
    return lambda x, *rest: function(
        *(_floating(each).astype("float64") for each in (x, *rest))
    ).astype(_floating(x).dtype)


def _saturated(x, dtype):
    if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return x.astype(dtype)
    info = np.iinfo(dtype)
    inside = [0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()]
    return np.array(inside, dtype)


def _whole(function):
    return lambda x: function(x) if x.dtype.kind == "f" else x


_erf = np.vectorize(math.erf, otypes=["float64"])
_ARITHMETIC = [getattr(operator, n) for n in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
_COMPARISONS = [getattr(operator, n) for n in ("lt", "le", "gt", "ge", "eq", "ne")]
_LITERALS = (0, 1, -1, 2, -3, 41, 300, 0.0, -0.0, 1.0, 0.1, 41.0, 1e-40, math.inf, math.nan)

BINARY = [
    *(_same(f.__name__, f) for f in (*_ARITHMETIC, *_COMPARISONS)),
    Row("maximum", _each(te.maximum), np.maximum, signed=False),
    Row("minimum", _each(te.minimum), np.minimum, signed=False),
    Row("where", _each(lambda a, b: te.where(a < b, a, b)), lambda a, b: np.where(a < b, a, b)),
    _same("logic", lambda a, b: ~(a > 0) & (b != 0) | (a == b)),
    _same("a * b + a", lambda a, b: a * b + a),
    _same("a + b - b", lambda a, b: a + b - b),
    Row("clip", lambda a, b: ops.clip(a, b, 3), lambda a, b: np.clip(a, b, 3), signed=False),
]


def _tf32(x):
    x = x.astype(np.float32).astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 11, -136))
    return np.copysign(np.floor(np.abs(x) / step + 0.5) * step, x).astype(np.float32)


UNARY = [
    _same("neg", operator.neg),
    _same("abs", abs),
    _same("x - x", lambda x: x - x),
    _same("x / x", lambda x: x / x),
    _same("x * x - x * x", lambda x: x * x - x * x),
    Row("cube", _each(lambda x: x**3), lambda x: x * x * x),
    Row("floor", _each(te.floor), _whole(np.floor)),
    Row("round", _each(te.round), _whole(np.rint)),
    Row("tf32", ops.tf32, _tf32),
    Row("sqrt", ops.sqrt, lambda x: np.sqrt(_floating(x))),
    Row("exp", ops.exp, _precisely(np.exp), 4),
    Row("log", _each(te.log), _precisely(np.log), 4),
    Row("tanh", ops.tanh, _precisely(np.tanh), 4),
    Row("erf", _each(te.erf), _precisely(_erf), 4),
    Row("sin", _each(te.sin), _precisely(np.sin), 4),
    Row("cos", _each(te.cos), _precisely(np.cos), 4),
    Row("relu", ops.relu, lambda x: np.maximum(x, 0), signed=False),
    Row(
        "sigmoid",
        ops.sigmoid,
        _precisely(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))),
        6,
        lambda x: (info := np.finfo(_floating(x).dtype)).tiny / info.eps / 6,
    ),
    Row(
        "gelu",
        ops.gelu,
        _precisely(lambda x: x / 2 * (1 + _erf(x / math.sqrt(2)))),
        4,
        lambda x: abs(_floating(x)),
    ),
    *(
        Row(f"to {t}", functools.partial(ops.cast, dtype=t), functools.partial(_saturated, dtype=t))
        for t in DTYPES
    ),
]
WITH_LITERALS = [
    row
    for f, c in itertools.product((*_ARITHMETIC, operator.lt, operator.eq), _LITERALS)
    for row in (
        _same(f"{f.__name__}(x, {c})", lambda x, f=f, c=c: f(x, c)),
        _same(f"{f.__name__}({c}, x)", lambda x, f=f, c=c: f(c, x)),
    )
]


def _summed(x):
    return x.astype("int32") if x.dtype.itemsize < 4 else x


def _sum(x):
    return _summed(x).sum(1, dtype=_summed(x).dtype)


def _along_rows(reduce):
    def ours(x):
        k = te.reduce_axis(x.shape[1])
        return te.compute(x.shape[:1], lambda i: reduce(x[i, k], k))

    return ours


def _softmax(x):
    powers = np.exp((x - x.max(1, keepdims=True)).astype("float64"))
    return (powers / powers.sum(1, keepdims=True)).astype(x.dtype)


def _layer_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)


def _normalised(x):
    one, zero = (te.compute(x.shape[1:], lambda i, c=c: c) for c in (1.0, 0.0))
    return ops.layer_norm(x, one, zero)


# These take rows of at most two values, whose sum has only one order.
REDUCING = [
    Row("sum", lambda x: ops.sum(x, 1), _sum, signed=False),
    Row("max", lambda x: ops.max(x, 1), lambda x: x.max(1), signed=False),
    Row("min", _along_rows(te.min), lambda x: x.min(1), signed=False),
    Row(
        "squares",
        _along_rows(lambda v, k: te.sum(v * v, k)),
        lambda x: _sum(_summed(x) ** 2),
        2,
    ),
    Row(
        "mean",
        lambda x: ops.mean(x, 1),
        lambda x: x.sum(1, dtype=None if x.dtype.kind == "f" else "float64") / x.shape[1],
        signed=False,
    ),
    Row("softmax", ops.softmax, lambda x: _softmax(_floating(x)) if x.size else x.max(1), 8),
    Row("layer_norm", _normalised, lambda x: _layer_norm(_floating(x)), 4),
]


def _padded(x):
    """Long enough for vectors and threads, with the two edge values far apart among zeros."""
    wide = np.zeros((len(x), 67), x.dtype)
    wide[:, [3, 66]] = x
    return wide


def groups():
    """Each is a name, rows of the table, and their inputs."""
    for a, b in itertools.product(DTYPES, repeat=2):
        yield f"{a} with {b}", BINARY, pairs(a, b)
    for dtype in UNSIGNED:
        yield f"{dtype} with {dtype}", BINARY, pairs(dtype, dtype)
        yield f"{dtype} alone", UNARY, [edges(dtype)]
    yield "uint32 with int8", BINARY, pairs("uint32", "int8")
    for half in HALVES:  # NumPy has no common type for most pairs with a bfloat16.
        for other in (half, "float32"):
            yield f"{half} with {other}", BINARY[:-1], pairs(half, other)
        yield f"{half} alone", UNARY[:6], [edges(half)]
    for dtype in DTYPES:
        both = np.stack(pairs(dtype, dtype), axis=1)
        yield f"{dtype} alone", UNARY, [edges(dtype)]
        yield f"{dtype} with literals", WITH_LITERALS, [edges(dtype)]
        yield f"{dtype} in pairs", REDUCING, [both]
        yield f"{dtype} in long rows", REDUCING[:5], [_padded(both[::7])]
        yield f"{dtype} in empty rows", REDUCING[:6], [np.zeros((3, 0), dtype)]
        yield f"{dtype} in no rows", REDUCING[:5], [np.zeros((0, 3), dtype)]

"""The inline maths against float64 NumPy, on every instruction set that this machine has."""

import ctypes
import math

import numpy as np
import pytest

from registry.target import Target
from tuner.backends.cpu import maths
from tuner.backends.cpu.text import FunctionText
from tuner.runtime import jit

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
EXACT |= {"sin": np.sin, "cos": np.cos}
TARGETS = ["cpu -mcpu=x86-64-v4", "cpu -mcpu=haswell", "cpu -mcpu=x86-64", "cpu -mcpu=neoverse-n1"]


def mapping(name, dtype, lanes, target):
    """IR that applies the function in place to a count of vectors."""
    element = {"float32": "float", "float64": "double"}[dtype]
    vector = f"<{lanes} x {element}>" if lanes > 1 else element
    function = FunctionText(target, {})
    function.scope.block = "loop"
    result = maths.emit(name, "%x", dtype, lanes, function)
    return "\n".join(
        [
            *function.declarations,
            "define void @map(ptr %data, i64 %count) {\nentry:\nbr label %loop\nloop:",
            f"%i = phi i64 [0, %entry], [%next, %{function.scope.block}]",
            f"%at = getelementptr [{lanes} x {element}], ptr %data, i64 %i",
            f"%x = load {vector}, ptr %at, align 4",
            *function.scope.lines,
            f"store {vector} {result}, ptr %at, align 4",
            "%next = add i64 %i, 1\n%more = icmp ult i64 %next, %count",
            "br i1 %more, label %loop, label %done\ndone:\nret void\n}",
        ]
    )


def samples(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    every_exponent = np.frombuffer(rng.bytes(8000 * info.bits // 8), dtype)
    overflow = np.log(info.max)
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.min, info.tiny]
    special += [info.smallest_subnormal, overflow - 1e-3, overflow + 1e-3]
    spans = [rng.uniform(-span, span, 6000) for span in (1, 4, 10, 1.25 * overflow)]
    spans.append(np.arange(-4200, 4200) * np.pi / 2)  # Where a sine or a cosine cancels
    values = np.concatenate([np.array(part, dtype) for part in (special, every_exponent, *spans)])
    return values[: len(values) // 96 * 96]


@pytest.mark.parametrize("text", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EXACT)
def test_accurate_to_a_few_ulp_and_right_at_the_edges(name, dtype, text):
    target, x, info = Target.parse(text), samples(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype("float64"))
        rounded = expected.astype(dtype)
    finite = np.isfinite(rounded)
    for lanes in (1, 2, 3, 4, 8, 16) if name == "exp" else (1, 16):
        code = jit.compile_object(mapping(name, dtype, lanes, target), target)
        if not jit.can_run(target):
            assert code.startswith(b"\x7fELF")
            continue
        library, y = jit.load(code, target), x.copy()
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("map"))
        call(y.ctypes.data, len(y) // lanes)
        np.testing.assert_array_equal(y[~finite], rounded[~finite])
        floor = info.smallest_subnormal
        np.testing.assert_allclose(y[finite], expected[finite], rtol=4 * info.eps, atol=floor)
        if name in ("tanh", "erf"):
            np.testing.assert_array_equal(y[abs(x) > 20], np.sign(x[abs(x) > 20]))
            assert np.nanmax(abs(y)) == 1

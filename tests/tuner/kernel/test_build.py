"""Building kernels from schedules and constants."""

import gc
import pickle
import weakref

import numpy as np
import pytest

from registry.errors import ArgumentError, TargetError
from registry.schedule import Schedule
from registry.target import Target
from tests.tuner.runtime.programs import ADD, elementwise
from tuner.backends.cpu import backend, codegen
from tuner.kernel import code
from tuner.kernel.compile import build
from tuner.runtime import jit, memory
from tuner.runtime.program import Argument, Function, Program

DENSE = "dense(f32[3,8], const.f32[5,8]) + const.f32[5]"
X, W, B = (np.random.default_rng(0).random(s, "float32") for s in [(3, 8), (5, 8), 5])


def packed():
    schedule = Schedule(DENSE)
    schedule.anchor.pack(next(o for o in schedule.anchor.operands if o.name == "x1"))
    return schedule


@pytest.mark.parametrize("schedule", [lambda: Schedule(DENSE), packed], ids=["plain", "packed"])
def test_constants_are_copied_and_those_left_out_stay_arguments(schedule):
    w, b = np.asfortranarray(W), B.copy()
    kernel, given = build(schedule(), {"x1": w, "x2": b}), weakref.ref(b)
    w[...] = b[...] = 0
    del b
    assert given() is None
    results = kernel(X), build(schedule(), {"x2": B})(X, W), build(schedule())(X, W, B)
    np.testing.assert_allclose(results, [X @ W.T + B] * 3, rtol=1e-5)


def test_prepare_runs_once_and_its_result_goes_with_the_kernel(monkeypatch, empty_cache):
    x, w, p, y = (Argument(name, (4,), "float32") for name in ("x0", "x1", "packed", "y"))
    accumulate = "%w = load float, ptr %p0\n%old = atomicrmw fadd ptr %p1, float %w monotonic"
    add = ADD.replace("%p1", "%out").replace("%p2", "%p1").replace("%out", "%p2")
    source = elementwise("prepare", 4, 2, accumulate) + elementwise("run", 4, 3, add)
    run, prepare = Function("run", (x,), (y,), (p,), 0), Function("prepare", (w,), (p,), (), 0)
    buffers = []

    def zeros(shape, dtype):
        buffers.append(weakref.ref(array := np.zeros(shape, dtype)))
        return array

    monkeypatch.setattr(
        codegen, "generate", lambda *_: Program(source, run, prepare, {"packed": ("", "x1")})
    )
    monkeypatch.setattr(backend, "aligned_zeros", zeros)
    kernel = build(Schedule("f32[4] + const.f32[4]"), {"x1": B[:4]})
    np.testing.assert_array_equal([kernel(B[1:]), kernel(B[1:])], [B[1:] + B[:4]] * 2)
    gc.disable()
    try:
        del kernel
        assert [buffer() for buffer in buffers] == [None]
    finally:
        gc.enable()


def test_code_is_compiled_once_and_outlives_the_cache(monkeypatch):
    first = build(packed(), {"x1": W, "x2": B})
    monkeypatch.delattr(jit, "compile_object")
    second = build(packed(), {"x1": 2 * W, "x2": B})
    code._cached.cache_clear()
    gc.collect()
    np.testing.assert_allclose([first(X), second(X)], [X @ W.T + B, 2 * X @ W.T + B], rtol=1e-5)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"W": W}, "no input 'W'. Its constants are: 'x1', 'x2'"),
        ({"x0": X}, "'x0' is not a constant"),
        ({"x1": W.T}, r"constant 'x1' must have shape \(5, 8\)"),
        ({"x1": W.astype("float64")}, "constant 'x1' must have dtype float32"),
        ([W, B], "must map input names to arrays"),
    ],
)
def test_wrong_constants(constants, message):
    with pytest.raises(ArgumentError, match=message):
        build(Schedule(DENSE), constants)


def test_a_kernel_for_another_architecture_is_refused():
    name = "neoverse-n1" if Target.host().machine == "x86_64" else "haswell"
    with pytest.raises(TargetError, match="cannot run here"):
        build(Schedule(DENSE, f"cpu -mcpu={name}"))


def test_a_kernel_describes_itself():
    schedule = Schedule(DENSE)
    kernel = build(schedule, {"x1": W})
    assert (kernel.schedule, kernel.workload) == (schedule, schedule.workload)
    assert "(x0: float32[3,8], x2: float32[5]) -> (" in repr(kernel)
    assert "define" in kernel.source and "ret" in kernel.assembly
    with pytest.raises(ArgumentError, match="cannot be pickled"):
        pickle.dumps(kernel)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1000, 1001)])
def test_buffers_are_aligned(shape):
    array = memory.aligned_zeros(shape, "float32")
    assert array.shape == shape and array.flags.carray
    assert array.ctypes.data % 64 == 0

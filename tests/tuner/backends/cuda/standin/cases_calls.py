"""Calls of CUDA kernels. `test_runtime.py` runs these against the stand-in driver."""

import gc
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pycuda.driver as cuda
import pytest
from pycuda import gpuarray

import tuner
from registry import Target, Workload
from registry.errors import ArgumentError, TargetError
from registry.rules.space import default_schedule, derive
from tests.tuner.backends.cuda.standin.driver import BLOCK_SECONDS, DRIVER, KERNEL_SECONDS
from tuner.backends.cuda import codegen
from tuner.backends.cuda.device import device
from tuner.backends.cuda.module import DeviceCode
from tuner.backends.cuda.nvrtc import compile_source
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime.program import Argument, Code, Function, Launch, Program

A, B = np.random.default_rng(0).standard_normal((2, 6, 8), "float32")
cuda.init()
PRIMARY = cuda.Device(0).retain_primary_context()


@pytest.fixture(scope="module")
def add():
    return tuner.compile("f32[6,8] + f32[6,8]", "cuda")


@pytest.fixture
def context():
    """As a user of pycuda has it."""
    PRIMARY.push()
    yield
    gc.collect()
    PRIMARY.pop()


class Foreign:
    """Some library's view of a pycuda array."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def copies():
    return sum(count for name, count in DRIVER.calls.items() if name.startswith("cuMemcpy"))


def test_the_target_is_read_from_the_device():
    target = Target.parse("cuda")
    assert (str(target), target.limits.multiprocessors) == ("cuda -arch=sm_90-emulated", 132)


def test_host_arrays_are_copied_in_any_layout(add):
    np.testing.assert_array_equal(add(A, np.asfortranarray(B)), A + B)
    out = np.zeros((6, 16), "float32")[:, ::2]
    assert add(A, B, out=out) is out
    np.testing.assert_array_equal(out, A + B)
    assert not DRIVER.current  # The context is popped.


def test_device_arrays_are_not_copied_or_waited_for(add, context):
    a, b = gpuarray.to_gpu(A), gpuarray.to_gpu(B)
    add(a, b)
    gc.collect()
    before = copies(), DRIVER.calls["cuStreamSynchronize"]
    result = add(a, b)
    assert (copies(), DRIVER.calls["cuStreamSynchronize"]) == before
    np.testing.assert_array_equal(result.get(), A + B)
    np.testing.assert_array_equal(add(A, b).get(), A + B)
    np.testing.assert_array_equal(add(a, b, out=np.empty_like(A)), A + B)


def test_a_call_is_ordered_with_the_caller_s_streams(add, context):
    first, second = cuda.Stream(1), cuda.Stream(1)
    a, b, c = (gpuarray.empty(A.shape, A.dtype) for _ in range(3))
    result = np.zeros_like(A)
    cuda.memcpy_htod_async(a.ptr, A, first)
    cuda.memcpy_htod_async(b.ptr, B, second)
    views = Foreign(a, stream=first.handle), Foreign(b, stream=second.handle)
    add(*views, out=Foreign(c, stream=second.handle))
    cuda.memcpy_htod_async(a.ptr, np.zeros_like(A), first)  # It must not overtake the kernel.
    first.synchronize()
    cuda.memcpy_dtoh_async(result, c.ptr, second)
    second.synchronize()
    np.testing.assert_array_equal(result, A + B)


def test_pytorch_s_current_stream_is_asked_for(add, context, monkeypatch):
    class Tensor(Foreign):
        device = "cuda:0"

        def new_empty(self, shape, dtype):
            return Tensor(gpuarray.empty(shape, dtype))

    stream, torch = cuda.Stream(1), types.ModuleType("torch")
    current = types.SimpleNamespace(cuda_stream=stream.handle)
    torch.cuda = types.SimpleNamespace(current_stream=lambda device: current)
    torch.Tensor, torch.float32 = Tensor, np.float32
    monkeypatch.setitem(sys.modules, "torch", torch)
    a, result = Tensor(gpuarray.empty(A.shape, A.dtype)), np.zeros_like(A)
    cuda.memcpy_htod_async(a.array.ptr, A, stream)
    total = add(a, a)
    cuda.memcpy_dtoh_async(result, total.array.ptr, stream)
    stream.synchronize()
    np.testing.assert_array_equal(result, A + A)


def test_misaligned_device_arrays_are_staged(add, context):
    padded = gpuarray.to_gpu(np.concatenate([[7], A.ravel()], dtype="float32"))
    out = gpuarray.to_gpu(np.full(49, 7, "float32"))
    add(padded[1:].reshape(6, 8), B, out=out[1:].reshape(6, 8))
    np.testing.assert_array_equal(out.get(), [7, *(A + B).ravel()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<f8"}, "must have dtype float32, not float64"),
        ({"typestr": ">f4"}, "must have dtype float32"),
        ({"shape": (8, 6)}, r"must have shape \(6, 8\)"),
        ({"strides": (4, 24)}, "not C-contiguous"),
        ({"data": (A.ctypes.data, False)}, "does not point to GPU memory"),
        ({"data": None}, "cannot be read as a device array"),
    ],
)
def test_a_wrong_device_array_is_explained(add, context, changes, message):
    with pytest.raises(ArgumentError, match=message):
        add(Foreign(gpuarray.to_gpu(A), **changes), B)
    np.testing.assert_array_equal(add(A, B), A + B)


def test_outputs_must_be_their_own(add, context):
    a = gpuarray.to_gpu(A)
    with pytest.raises(ArgumentError, match="overlaps input"):
        add(a, B, out=a)
    with pytest.raises(ArgumentError, match="read-only"):
        add(A, B, out=Foreign(a, data=(a.ptr, True)))


def test_constants_are_prepared_once_and_freed_with_the_kernel(add):
    workload = Workload.parse("conv2d(f32[1,8,4,4], const.f32[8,8,3,3], padding=1)")
    choices = default_schedule(workload, "cuda").choices
    schedule = derive(workload, "cuda", {n: "tile 2" for n in choices if n.endswith("winograd")})
    x, w = sample_inputs(workload)
    expected = evaluate(workload, [x, w])
    gc.collect()
    add(A, B)
    held = len(DRIVER.memory)
    kernel = tuner.compile(workload, constants={workload.inputs[1].name: w}, schedule=schedule)
    w[...] = 0
    launches = []
    for _ in range(3):
        before = DRIVER.calls["cuLaunchKernel"]
        assert mismatch(kernel(x), expected, 1e-4) is None
        launches.append(DRIVER.calls["cuLaunchKernel"] - before)
    assert launches[0] > launches[1] == launches[2]
    del kernel
    gc.collect()
    add(A, B)
    assert len(DRIVER.memory) == held


def test_a_constant_may_be_a_device_array(context):
    workload = Workload.parse("f32[6,8] * const.f32[6,8]")
    constants = {workload.inputs[1].name: gpuarray.to_gpu(B)}
    np.testing.assert_array_equal(tuner.compile(workload, "cuda", constants=constants)(A), A * B)


def test_a_bad_index_is_an_error_that_passes():
    take = tuner.compile("take(f32[6,8], i64[2], axis=0)", "cuda")
    with pytest.raises(ArgumentError, match="out of range"):
        take(A, np.array([1, 6]))
    np.testing.assert_array_equal(take(A, np.array([5, 0])), A[[5, 0]])


def test_a_model_keeps_its_layers_results_on_the_device(tmp_path):
    networks = pytest.importorskip("tests.tuner.frontends.onnx.networks")
    path = networks.residual(tmp_path / "residual.onnx")
    model = tuner.load_onnx(path, dims={"batch": 2})
    run, inputs = tuner.compile(model, "cuda"), {"image": networks.floats(2, 3, 8, 8)}
    networks.assert_right(run, path, inputs)
    before = copies()
    networks.assert_right(run, path, {"image": -inputs["image"]})
    assert copies() == before + 2
    assert [layer.name for layer in run.profile(inputs, runs=1)] == [x.name for x in model.layers]


def test_a_dynamic_kernel_serves_every_size_with_one_copy_of_its_weights(context, monkeypatch):
    kernel = tuner.compile("dense(f32[n,8], const.f32[6,8])", "cuda", constants={"x1": B})
    monkeypatch.delattr(codegen, "generate")
    for n in (0, 1, 37, 5000, *range(2, 12)):
        x = np.random.default_rng(n).standard_normal((n, 8), "float32")
        np.testing.assert_allclose(kernel(x), x @ B.T, atol=1e-5)
    np.testing.assert_allclose(kernel(gpuarray.to_gpu(A)).get(), A @ B.T, atol=1e-5)
    assert len({module.at({"n": 1})._bound[0] for module in kernel.modules}) == 1
    with pytest.raises(ArgumentError, match=r"must have shape \(n, 8\)"):
        kernel(A.T)


def test_a_model_with_a_dynamic_batch(tmp_path):
    networks = pytest.importorskip("tests.tuner.frontends.onnx.networks")
    path = networks.residual(tmp_path / "residual.onnx")
    run = tuner.compile(tuner.load_onnx(path), "cuda")
    for batch in (1, 3, 1):
        networks.assert_right(run, path, {"image": networks.floats(batch, 3, 8, 8)})


def test_large_shared_memory_is_asked_for():
    source = """extern "C" __global__ void far(float* out) {
        extern __shared__ float4 pool[];
        ((float*)pool)[20000] = 3.0f; *out = ((float*)pool)[20000]; }"""
    launch, out = Launch("far", (1, 1, 1), (1, 1, 1), 100_000, (0,)), Argument("y", (), "float32")
    program = Program(source, Function("run", (), (out,), launches=(launch,)), None)
    gpu, result = device(), np.zeros((), "float32")
    with gpu.active():
        module = DeviceCode(gpu, Code(program, (compile_source(source, "sm_90").cubin,)), {}, {})
        module.launch([pointer := module.allocate(out)])
        gpu.download(result, pointer)
    assert result == 3


def test_threads_share_a_kernel(add):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: add(A * n, B), range(12)))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, A * n + B)


def test_a_small_kernel_is_timed_without_the_host_s_delay(add):
    stopwatch = add.stopwatch(A, B)
    assert stopwatch.check() > 4 * KERNEL_SECONDS  # On the stand-in's clock, which is made up.
    assert stopwatch.run(10) == pytest.approx(10 * (KERNEL_SECONDS + BLOCK_SECONDS), rel=0.01)


def test_another_architecture_is_refused():
    with pytest.raises(TargetError, match=r"cannot run on this machine's .* \(sm_90\)"):
        tuner.compile("relu(f32[6,8])", "cuda -arch=sm_80")(A)


def test_running_out_of_device_memory_passes(add):
    with pytest.raises(MemoryError, match="the GPU is out of memory"), device().active():
        device().allocate(1 << 40)
    np.testing.assert_array_equal(add(A, B), A + B)


def test_a_forked_child_is_told_to_spawn(add):
    add(A, B)
    if not (child := os.fork()):
        try:
            add(A, B)
        except TargetError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_sticky_error_says_that_the_process_is_lost():
    program = """if True:
        import tuner
        module = tuner.compile("f32[6,8] + f32[6,8]", "cuda").modules[0].at({})
        with module.gpu.active():
            module.launch([16, 32, 48])
            module.gpu.stream.synchronize()"""
    done = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True)
    assert done.returncode == 1  # And not pycuda's abort
    assert "illegal memory access. The GPU is lost to this process" in done.stderr

"""Calls of CUDA kernels. `test_runtime.py` runs these against the stand-in driver."""

import ctypes
import functools
import gc
import itertools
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
from tuner.backends.choice import backend_for
from tuner.backends.cuda import codegen
from tuner.backends.cuda.device import device
from tuner.backends.cuda.nvrtc import compile_source
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime.constants import Constants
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


def calls_of(function):
    before = DRIVER.calls.copy()
    function()
    return DRIVER.calls - before


def test_the_target_is_read_from_the_device():
    target = Target.parse("cuda")
    assert str(target) == "cuda -arch=sm_90-emulated -model=stand-in-gpu-emulated-132sm"
    assert target.is_local and target.serving[-1].is_local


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
    class Parameter:
        is_cuda, layout, dtype = True, "strided", "torch.float32"

        def __init__(self, array):
            self.array, self.shape, self.nbytes = array, array.shape, array.nbytes
            self.data_ptr, self.get_device = lambda: array.ptr, lambda: 0
            self.is_contiguous, self.is_neg = lambda: True, lambda: False

        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("it requires grad")

        def new_empty(self, shape, dtype):
            return Parameter(gpuarray.empty(shape, dtype))

    stream, torch = cuda.Stream(1), types.ModuleType("torch")
    torch._C = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda device: stream.handle)
    torch.Tensor, torch.float32, torch.strided = Parameter, np.float32, Parameter.layout
    monkeypatch.setitem(sys.modules, "torch", torch)
    a, result = Parameter(gpuarray.empty(A.shape, A.dtype)), np.zeros_like(A)
    cuda.memcpy_htod_async(a.array.ptr, A, stream)
    total = add(a, a)
    cuda.memcpy_dtoh_async(result, total.array.ptr, stream)
    stream.synchronize()
    np.testing.assert_array_equal(result, A + A)


def test_an_array_that_hides_its_stream_is_waited_for_and_not_kept(add, context):
    hidden, array = cuda.Stream(1), Foreign(gpuarray.empty(A.shape, A.dtype))
    array.block_until_ready = hidden.synchronize
    cuda.memcpy_htod_async(array.array.ptr, A, hidden)
    total = add(array, array)
    cuda.memcpy_htod_async(array.array.ptr, B, hidden)  # Its owner uses the memory again.
    hidden.synchronize()
    np.testing.assert_array_equal(total.get(), A + A)


CHAIN = "matmul(matmul(f32[6,8], w := f32[8,8]), w)"
SQUARE = np.vstack([B, A[:2]])


@pytest.mark.parametrize("spec", ["f32[6,8] * sum(f32[8,8], axis=0)", CHAIN])
def test_a_warm_call_makes_at_most_four_driver_calls(spec, context):
    kernel, stream = tuner.compile(spec, "cuda"), cuda.Stream(1)
    arrays = [gpuarray.to_gpu(x) for x in (A, SQUARE, A)]
    *inputs, out = (Foreign(array, stream=stream.handle) for array in arrays)
    kernel(*inputs, out=out)
    assert sum(calls_of(lambda: kernel(*inputs, out=out)).values()) <= 4
    kernel(*arrays[:2])
    assert sum(calls_of(lambda: kernel(*arrays[:2], out=arrays[2])).values()) <= 4


def test_streams_do_not_share_scratch_memory(context):
    kernel, streams = tuner.compile(CHAIN, "cuda"), [cuda.Stream(1), cuda.Stream(1)]
    for stream in streams:
        kernel(*(Foreign(gpuarray.to_gpu(x), stream=stream.handle) for x in (A, SQUARE)))
    stagings = (kernel.modules[0]._stagings.take(stream.handle) for stream in streams)
    assert len({staging.reserve("workspace", 1) for staging in stagings}) == 2


def test_even_a_first_call_can_be_captured_in_a_graph(context):
    kernel, stream, gpu = tuner.compile(CHAIN, "cuda"), cuda.Stream(1), device()
    arrays = [gpuarray.to_gpu(x) for x in (0 * A, SQUARE, A)]
    *inputs, out = (Foreign(array, stream=stream.handle) for array in arrays)
    handle, graph = ctypes.c_void_p(stream.handle), ctypes.c_void_p()
    gpu.call("cuStreamBeginCapture_v2", handle, 0)
    try:
        kernel(*inputs, out=out)
        with pytest.raises(ArgumentError, match="captured in a CUDA graph"):
            kernel(A, inputs[1])
    finally:
        gpu.call("cuStreamEndCapture", handle, ctypes.byref(graph))
    cuda.memcpy_htod_async(arrays[0].ptr, A, stream)
    gpu.call("cuGraphLaunch", gpu.make("cuGraphInstantiateWithFlags", None, graph, 0), handle)
    stream.synchronize()
    np.testing.assert_allclose(arrays[2].get(), A @ SQUARE @ SQUARE, atol=1e-4)


def test_misaligned_device_arrays_are_staged(add, context):
    padded = gpuarray.to_gpu(np.concatenate([[7], A.ravel()], dtype="float32"))
    out = gpuarray.to_gpu(np.full(49, 7, "float32"))
    add(padded[1:].reshape(6, 8), B, out=out[1:].reshape(6, 8))
    np.testing.assert_array_equal(out.get(), [7, *(A + B).ravel()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<f8", "strides": None}, "must have dtype float32, not float64"),
        ({"typestr": ">f4"}, "must have dtype float32"),
        ({"shape": (8, 6), "strides": None}, r"must have shape \(6, 8\)"),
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
        launches.append(calls_of(functools.partial(kernel, x))["cuLaunchKernel"])
        assert mismatch(kernel(x), expected, 1e-4) is None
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


def test_a_dynamic_kernel_serves_every_size_with_one_copy_of_its_weights(context, monkeypatch):
    kernel = tuner.compile("dense(f32[n,8], const.f32[6,8])", "cuda", constants={"x1": B})
    monkeypatch.delattr(codegen, "generate")
    for n in (0, 1, 37, 5000, *range(2, 12)):
        x = np.random.default_rng(n).standard_normal((n, 8), "float32")
        np.testing.assert_allclose(kernel(x), x @ B.T, atol=1e-5)
    np.testing.assert_allclose(kernel(gpuarray.to_gpu(A)).get(), A @ B.T, atol=1e-5)
    assert len({module.leg([]).bound[0] for module in kernel.modules}) == 1
    with pytest.raises(ArgumentError, match=r"must have shape \(n, 8\)"):
        kernel(A.T)


def test_large_shared_memory_is_asked_for():
    source = """extern "C" __global__ void far(float* out) {
        extern __shared__ float4 pool[];
        ((float*)pool)[20000] = 3.0f; *out = ((float*)pool)[20000]; }"""
    launch, out = Launch("far", (1, 1, 1), (1, 1, 1), 100_000, (0,)), Argument("y", (), "float32")
    program = Program(source, Function("run", (), (out,), launches=(launch,)), None)
    code, target = Code(program, (compile_source(source, "sm_90").cubin,)), Target.parse("cuda")
    assert backend_for(target).load(code, target, Constants.of({}), {}).entry({})() == 3


def test_threads_share_a_kernel(add):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: add(A * n, B), range(12)))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, A * n + B)


def test_a_small_kernel_is_timed_without_the_host_s_delay(add):
    stopwatch = add.stopwatch(A, B)
    assert stopwatch.run(10) == pytest.approx(10 * (KERNEL_SECONDS + BLOCK_SECONDS), rel=0.01)


def test_each_timed_call_reads_what_has_left_the_cache(monkeypatch):
    kernel = tuner.compile("f32[60,8] * const.f32[60,8]", "cuda", constants={"x1": A.repeat(10, 0)})
    stopwatch, graphs = kernel.stopwatch(B.repeat(10, 0)), []
    monkeypatch.setattr(DRIVER, "_run", lambda timed, _: graphs.append(timed) or 1e-4)
    stopwatch.run(1)
    reads = [launch[-1][1:] for launch in graphs[-1]]
    first_again = reads.index(reads[0], 1) if reads[0] in reads[1:] else len(reads)
    assert len(reads) > 1 and len({*itertools.chain(*reads[:first_again])}) == 2 * first_again
    assert first_again == len(reads) or first_again * 2 * A.nbytes * 10 > device().cache_bytes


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
        module = tuner.compile("f32[6,8] + f32[6,8]", "cuda").modules[0]
        module.stopwatch({}, [1 << 40] * 3).check()"""
    done = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True)
    assert done.returncode == 1  # And not pycuda's abort
    assert "illegal memory access. The GPU is lost to this process" in done.stderr

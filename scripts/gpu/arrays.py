"""The parts of the check that call kernels on other libraries' arrays."""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tuner
from registry import Target
from scripts.gpu import peers
from tuner.backends.cuda.device import device
from tuner.cli.output import duration
from tuner.reference.samples import sample_inputs


def check_arrays(target: Target, args: argparse.Namespace) -> None:
    ways = {"NumPy": lambda kernel, *arrays: kernel(*arrays), "pycuda": _with_pycuda}
    if peers.torch_has_gpu():
        ways["PyTorch's parameters, on a busy stream"] = _with_torch
        ways["PyTorch, in a captured graph"] = _captured
    for name, call in (("cupy", _with_cupy), ("jax", _with_jax)):
        if importlib.util.find_spec(name) and not target.emulated:
            ways[f"{name}, on a busy stream"] = call
    # One launch, and several with scratch memory between them.
    specs = {"relu(f32[64,48] + f32[64,48])": lambda a, b: np.maximum(a + b, 0)}
    specs["matmul(matmul(x := f32[48,48], f32[48,48]), x)"] = lambda a, b: a @ b @ a
    for name, call in ways.items():
        for spec, expected in specs.items():
            kernel = tuner.compile(spec, target)
            arrays = sample_inputs(kernel.workload)
            np.testing.assert_allclose(call(kernel, *arrays), expected(*arrays), atol=1e-3)
        print(f"{name}: right")


def time_calls(target: Target, args: argparse.Namespace) -> None:
    """The host's time for a call that it does not wait for."""
    if not peers.torch_has_gpu():
        print("Skipped: it needs PyTorch with CUDA.")
        return
    import torch

    kernel = tuner.compile("f32[1024] + f32[1024]", target)
    a, b, out = torch.ones(3, 1024, device="cuda")
    calls = {
        "kernel(a, b, out=out)": lambda: kernel(a, b, out=out),
        "kernel(a, b)": lambda: kernel(a, b),
        "torch.add(a, b)": lambda: torch.add(a, b),
    }
    for name, call in calls.items():
        print(f"{name:24}{duration(statistics.median(_each(call) for _ in range(9)))}")


def _each(call: Callable[[], object], count: int = 500) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _with_pycuda(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    from pycuda import gpuarray

    with device().active():
        return kernel(*map(gpuarray.to_gpu, arrays)).get()


def _with_torch(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        sources = [torch.from_numpy(array).cuda() for array in arrays]
        late = [torch.nn.Parameter(torch.zeros_like(source)) for source in sources]
        out = kernel(*late)  # Loading the kernel waits for the GPU, so get that over with.
        busy = torch.ones(8192, 8192, device="cuda")
        busy @ busy
        for tensor, source in zip(late, sources, strict=True):
            tensor.data.copy_(source)
        return kernel(*late, out=out).cpu().numpy()


def _captured(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    """Its first call of all is the one that is captured."""
    import torch

    late, graph = [torch.zeros(a.shape, device="cuda") for a in arrays], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(*late)
    for tensor, array in zip(late, arrays, strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    return out.cpu().numpy()


def _with_cupy(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        sources = [cupy.asarray(array) for array in arrays]
        late = [cupy.zeros_like(source) for source in sources]
        out = kernel(*late)
        busy = cupy.ones((8192, 8192), "float32")
        busy @ busy
        for array, source in zip(late, sources, strict=True):
            array[...] = source
        return kernel(*late, out=out).get()


def _with_jax(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax.numpy as jnp

    kernel(*arrays)
    busy = jnp.zeros((8192, 8192), "float32")
    zero = (busy @ busy)[0, 0]
    result = kernel(*(jnp.asarray(array) + zero for array in arrays))
    with device().active():
        return result.get()

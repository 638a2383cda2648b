"""PyTorch, CuPy and pycuda on the GPU, as far as this machine has them."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry import TunebookError, Workload
from registry.target.gpu import local_gpu
from scripts.benchmarks.peers.fusion import fused
from tuner.backends.cuda.device import device
from tuner.backends.cuda.stopwatch import GRAPH_SECONDS, MOST_REPEATS
from tuner.cli.spec_calls import bind, read_calls
from tuner.reference.compare import mismatch

_PEER_TOLERANCE = 1e-3  # cuDNN may choose Winograd's algorithm too.


@functools.cache
def torch_has_gpu() -> bool:
    if local_gpu().emulated or not importlib.util.find_spec("torch"):
        return False
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch.cuda.is_available()


def array_libraries() -> dict[str, Callable[..., np.ndarray]]:
    """For each, a function that calls a kernel on that library's copies of some arrays."""
    libraries = {"NumPy": lambda kernel, *arrays: kernel(*arrays), "pycuda": _with_pycuda}
    if torch_has_gpu():
        libraries["PyTorch, on a busy stream"] = _with_torch
    if importlib.util.find_spec("cupy") and not local_gpu().emulated:
        libraries["CuPy, on a busy stream"] = _with_cupy
    return libraries


def _with_pycuda(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    from pycuda import gpuarray

    with device().active():
        return kernel(*map(gpuarray.to_gpu, arrays)).get()


def _with_torch(kernel: Any, *arrays: np.ndarray) -> np.ndarray:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        sources = [torch.from_numpy(array).cuda() for array in arrays]
        late = [torch.zeros_like(source) for source in sources]
        out = kernel(*late)  # Loading the kernel waits for the GPU, so get that over with.
        busy = torch.ones(8192, 8192, device="cuda")
        busy @ busy
        for tensor, source in zip(late, sources, strict=True):
            tensor.copy_(source)
        return kernel(*late, out=out).cpu().numpy()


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


def torch_timer(
    workload: Workload, arrays: Sequence[np.ndarray], expected: Any
) -> Callable[[int], float]:
    """PyTorch's fastest right way, replayed from a graph as ours is, so without Python."""
    import torch

    from scripts.benchmarks.peers import pytorch

    timers, tensors = [], [torch.from_numpy(array).cuda() for array in arrays]
    tree = read_calls(workload)
    with torch.no_grad():
        for each in dict.fromkeys([tree, fused(tree, [array.shape for array in arrays])]):
            call = bind(pytorch._in_place(each), pytorch._LIBRARY, tensors)
            if mismatch([call().cpu().numpy()], expected, _PEER_TOLERANCE) is None:
                repeats = math.ceil(GRAPH_SECONDS / _graph_timer(call, 1)(1))
                timers.append(_graph_timer(call, min(4 * repeats, MOST_REPEATS)))
    if not timers:
        raise TunebookError(f"PyTorch's result for {workload.name} differs from the reference")
    return min(timers, key=lambda timer: timer(1))


def _graph_timer(call: Callable[[], Any], repeats: int) -> Callable[[int], float]:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def run(calls: int, operands: object = call) -> float:  # The graph does not own its inputs.
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replays = math.ceil(calls / repeats)
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e-3 / (replays * repeats) * calls

    return run

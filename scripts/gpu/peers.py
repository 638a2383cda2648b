"""PyTorch on the GPU, timed as our kernels are."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from registry import TunebookError, Workload
from registry.target.gpu import local_gpu
from scripts.benchmarks.peers.fusion import fused
from tuner.backends.cuda.device import device
from tuner.backends.cuda.stopwatch import GRAPH_SECONDS, MOST_REPEATS, cold_seconds, copies_for
from tuner.cli.numpy_peer import bind, read_calls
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


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def on_device(run: Callable[..., Any]) -> Callable[..., dict[str, np.ndarray]]:
    """A model or a session that is given pycuda's copies of its inputs."""
    from pycuda import gpuarray

    def call(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with device().active():
            results = run({name: gpuarray.to_gpu(array) for name, array in inputs.items()})
            return {name: array.get() for name, array in results.items()}

    return call


def captured(*calls: Callable[[], object]) -> Any:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.operands = calls  # The graph does not own its inputs.
    return graph


def torch_timer(
    workload: Workload, arrays: Sequence[np.ndarray], expected: Any
) -> Callable[[int], float]:
    """PyTorch's fastest right way, replayed from a graph on a cold cache, and so without Python."""
    import torch

    from scripts.benchmarks.peers import pytorch

    timers, tensors = [], [torch.from_numpy(array).cuda() for array in arrays]
    tree, size = read_calls(workload), sum(array.nbytes for array in arrays)
    halves = any(array.dtype == "float16" for array in arrays)  # Its results then are, too.
    with torch.no_grad():
        for each in dict.fromkeys([tree, fused(tree, [array.shape for array in arrays])]):
            bound = functools.partial(bind, pytorch._in_place(each), pytorch._LIBRARY)
            result = bound(tensors)().float().cpu().numpy()
            if mismatch([result], expected, _PEER_TOLERANCE * (1 + 4 * halves)) is None:
                once = min(_graph_timer([bound(tensors)])(1) for _ in range(2))
                repeats = min(math.ceil(2 * GRAPH_SECONDS / once), MOST_REPEATS)
                count = copies_for(device(), size, repeats)
                calls = [bound([tensor.clone() for tensor in tensors]) for _ in range(count)]
                timers.append(_graph_timer([calls[n % count] for n in range(repeats)]))
    if not timers:
        raise TunebookError(f"PyTorch's result for {workload.name} differs from the reference")
    return min(timers, key=lambda timer: timer(1))


def _graph_timer(calls: Sequence[Callable[[], Any]]) -> Callable[[int], float]:
    import torch

    gpu, graph = device(), captured(*calls)
    graph.replay()
    torch.cuda.synchronize()

    def run(count: int) -> float:
        replays = math.ceil(count / len(calls))
        with torch.cuda.stream(torch.cuda.ExternalStream(gpu.own_stream.value)), gpu.active():
            total = sum(cold_seconds(gpu, graph.replay) for _ in range(replays))
        return total / (replays * len(calls)) * count

    return run

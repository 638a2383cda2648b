"""The part of the check that tunes whole networks and races them. Their weights are random."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import tuner
from registry import Registry, Target, TunebookError, dispatch
from scripts.gpu import peers
from scripts.gpu.kernels import row, tune_for_part
from tuner.cli.output import duration
from tuner.measure.race import speedup, take_turns
from tuner.reference.compare import mismatch

_TOLERANCE = 1e-3
_NEEDS = ("onnx", "huggingface_hub", "safetensors")


def race_networks(target: Target, args: argparse.Namespace) -> None:
    """From the call until the GPU has finished, with inputs and outputs on the device."""
    if not peers.torch_has_gpu() or not all(map(importlib.util.find_spec, _NEEDS)):
        print(f"Skipped: it needs PyTorch with CUDA, and {', '.join(_NEEDS)}.")
        return
    networks = {"ResNet-18": _resnet18(), "MiniLM": _minilm()}
    models = {name: _exported(*network) for name, network in networks.items()}
    with Registry(args.db) as db:
        tune_for_part(list(models.values()), db, args, 0.7)
        row("", "default", "tuned", "eager", "as a graph", "with TF32", "× eager", "× graph")
        for name, (module, inputs) in networks.items():
            ours = {"default": tuner.compile(models[name], target)}
            with dispatch(db):
                ours["tuned"] = tuner.compile(models[name], target)
            _race(name, ours, module.cuda(), {key: x.cuda() for key, x in inputs.items()})


def _race(name: str, ours: Mapping[str, Any], module: Any, inputs: Mapping[str, Any]) -> None:
    import torch

    with torch.no_grad():
        eager = functools.partial(module, *inputs.values())
        expected = eager().cpu().numpy()
        calls = {key: functools.partial(run, inputs) for key, run in ours.items()}
        for key, call in calls.items():
            if fault := mismatch(call()["output"].cpu().numpy(), expected, _TOLERANCE):
                raise TunebookError(f"{name}, {key}: {fault}")
        calls |= {"eager": eager, "graph": peers.captured(eager).replay}
        with peers.tf32():
            eager()
            calls["TF32"] = peers.captured(eager).replay
        times = take_turns({key: functools.partial(_latency, x) for key, x in calls.items()}, 7)
    ratios = (f"{speedup(times['tuned'], times[peer]):.2f}" for peer in ("eager", "graph"))
    row(name, *(duration(statistics.median(turns)) for turns in times.values()), *ratios)


def _latency(call: Callable[[], object], count: int = 15) -> float:
    import torch

    samples = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _exported(module: Any, inputs: Mapping[str, Any]) -> Any:
    import torch

    file, names = io.BytesIO(), {"input_names": list(inputs), "output_names": ["output"]}
    with warnings.catch_warnings(action="ignore"):  # The older exporter takes a tenth of the time.
        torch.onnx.export(module, tuple(inputs.values()), file, dynamo=False, **names)
    return tuner.load_onnx(file.getvalue())


def _resnet18() -> tuple[Any, dict[str, Any]]:
    """With batch norm folded."""
    import torch
    from torch.fx.experimental.optimization import fuse

    from scripts.benchmarks.catalogue.modules import ResNet

    torch.manual_seed(0)
    return fuse(ResNet().eval()).eval(), {"image": torch.randn(1, 3, 224, 224)}


def _minilm() -> tuple[Any, dict[str, Any]]:
    """128 tokens."""
    import torch

    from scripts.benchmarks.catalogue.inputs import random_tokens
    from scripts.gpu.minilm import RandomMiniLM

    torch.manual_seed(0)
    inputs = {name: torch.from_numpy(array) for name, array in random_tokens(1, 128).items()}
    return RandomMiniLM().eval(), inputs

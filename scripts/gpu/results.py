"""The parts of the check that compare results: schedules, dynamic sizes, models and recovery."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tuner
from registry import ScheduleError, Target, TunebookError, Workload
from registry.errors import FallbackWarning
from registry.rules.space import default_schedule, derive, sample
from scripts.gpu import peers
from tests.tuner.backends.cuda.standin import faulty_worker
from tuner.measure.measurer import Measurer
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

ODD = (
    "matmul(f16[70,136], f16[136,200])",
    "matmul(f32[33,17], f32[17,29])",
    "matmul(transpose(bf16[300,136]), bf16[300,264])",
    "relu(dense(f16[131,509], const.f16[77,509]) + const.f32[77])",
    "dense(u8[150,1000], const.i8[90,1000])",
    "matmul(i8[65,70], i8[70,33])",
    "matmul(tf32(f32[70,150]), tf32(f32[150,90]))",
    "conv2d(f16[2,24,11,13], const.f16[40,24,3,3], padding=1)",
    "conv2d(u8[1,3,19,19], const.i8[20,3,7,7], stride=2, padding=3)",
    "dense(f16[3,1000], const.f16[77,1000])",
    "dense(i8[1,1040], const.i8[77,1040])",
    "attention(f32[2,3,70,24], f32[2,3,70,24], f32[2,3,70,40], causal=True)",
    "matmul(softmax(matmul(f32[2,19,8], f32[2,8,19]) * 0.125), f32[2,19,8])",
    "layer_norm(f32[5,77], const.f32[77], const.f32[77])",
    "conv2d(f32[2,9,11,13], const.f32[10,9,3,3], padding=1)",
    "conv2d_transpose(f32[1,4,7,7], const.f32[4,6,2,2], stride=2)",
    "max_pool2d(f32[1,3,15,15], 3, stride=2, padding=1)",
    "sum(f32[301,257])",
    "take(const.f32[50,9], i64[7], axis=0)",
)
DYNAMIC = (
    "relu(dense(f16[n,72], const.f16[40,72]))",
    "matmul(bf16[24,n], bf16[n,40])",
    "dense(i8[n,80], const.i8[24,80])",
    "attention(f32[1,2,n,16], f32[1,2,n,16], f32[1,2,n,16], causal=True)",
    "softmax(f32[3,n])",
    "conv2d(f32[n,5,6,7], const.f32[9,5,3,3], padding=1)",
    "i32[n,9] * i32[n,9] + cast(i8[n,9], i32)",
)


def check_recovery(target: Target, args: argparse.Namespace) -> None:
    workload = Workload.parse("relu(f32[512])")
    (name,) = (n for n in default_schedule(workload, target).choices if n.endswith("block_size"))
    sizes = (128, faulty_worker.ILLEGAL, faulty_worker.IDLE, 256)
    first, *others = (derive(workload, target, {name: size}) for size in sizes)
    Measurer.worker_module = faulty_worker.__name__
    with Measurer(target) as measurer:
        found = [result.status for result in measurer.measure(others, incumbent=first)]
    print(f"An illegal address, idle threads, and a right kernel: {', '.join(found)}")
    if found != ["crash", "wrong", "ok"]:
        raise TunebookError("they should be: crash, wrong, ok")


def check_schedules(target: Target, args: argparse.Namespace) -> None:
    """In workers, so that a fault ends no other."""
    rng, faults = random.Random(args.seed), 0
    with Measurer(target) as measurer:
        for spec in ODD[:2] if args.tiny else ODD:
            workload = Workload.parse(spec)
            schedules = [first := default_schedule(workload, target)]
            named = [name for name in first.choices if name.endswith(".instruction")]
            schedules += [derive(workload, target, {name: "wgmma"}) for name in named]
            for _ in range(1 if args.tiny else 10):
                with contextlib.suppress(ScheduleError):  # Past the device's limits
                    schedules.append(sample(workload, target, rng))
            results = list(measurer.measure(schedules, incumbent=first))
            # The compiler may refuse a random schedule for its registers, but not the default.
            refused = [m for m in results[1:] if "registers" in (m.error or "")]
            bad = [m for m in results if m.status != "ok" and m not in refused]
            print(f"{sum(m.status == 'ok' for m in results):3} right, {len(bad)} bad  {spec}")
            for m in bad:
                print(f"    {m.status}: {m.error}\n    decisions: {m.schedule.decisions}")
            faults += len(bad)
    if faults:
        raise TunebookError(f"{faults} schedules failed")


def check_dynamic_sizes(target: Target, args: argparse.Namespace) -> None:
    for spec in DYNAMIC[:1] if args.tiny else DYNAMIC:
        kernel = tuner.compile(spec, target)
        for n in (1, 37) if args.tiny else (1, 37, 64, 333, 2, 37):
            bound = kernel.workload.bind(n=n)
            inputs = sample_inputs(bound)
            if fault := mismatch(kernel(*inputs), evaluate(bound, inputs)):
                raise TunebookError(f"{spec} at n={n}: {fault}")
        print(f"right  {spec}")


def missing_for_models() -> list[str]:
    return [x for x in ("onnx", "onnxruntime", "pytest") if not importlib.util.find_spec(x)]


def check_models(target: Target, args: argparse.Namespace) -> None:
    if missing := missing_for_models():
        print(f"Skipped: it needs {', '.join(missing)}.")
        return
    from tests.tuner.frontends.onnx import networks
    from tests.tuner.graph import decoders

    with tempfile.TemporaryDirectory(prefix="tunebook-gpu-check-") as folder:
        path = networks.encoder(Path(folder, "encoder.onnx"))
        run = tuner.compile(tuner.load_onnx(path), target)
        run.save(saved := Path(folder, "encoder.tunebook"))
        for name, each in (("compiled", run), ("saved", tuner.load(saved))):
            for sizes in ((1, 5), (3, 17), (1, 5)):
                networks.assert_right(each, path, networks.sentence(*sizes))
                networks.assert_right(peers.on_device(each), path, networks.sentence(*sizes))
            print(f"right  an encoder, {name}, on host and device arrays")
    if args.tiny:
        return
    model = decoders.decoder()
    session = peers.on_device(tuner.compile(tuner.load_onnx(model), target).session())
    peer = decoders.by_hand(model)
    for inputs in decoders.tokens(1, [100, *[1] * 60]):
        np.testing.assert_allclose(session(inputs)["logits"], peer(inputs)["logits"], atol=1e-3)
    print("right  a decoder's session of 160 tokens")
    if peers.torch_has_gpu():
        _check_torch_compile()


def _check_torch_compile() -> None:
    import torch

    from tuner.frontends.torch.backend import backend

    warnings.simplefilter("error", FallbackWarning)  # Or PyTorch would stand in for a wrong result.
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().cuda()

    def network(x: torch.Tensor) -> torch.Tensor:
        return layer.linear1(layer(x).cummax(1).values)  # That stays with PyTorch.

    compiled = torch.compile(network, backend=backend)
    for dtype, length in ((None, 9), (None, 33), (torch.float16, 33)):
        x, bound = torch.randn(2, length, 64, device="cuda"), 2e-2 if dtype else 1e-3
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=bool(dtype)):
            torch.testing.assert_close(compiled(x), network(x), atol=bound, rtol=bound)
    print("right  torch.compile on CUDA tensors")


def check_own_kernels(target: Target, args: argparse.Namespace) -> None:
    if target.emulated:
        return print("Skipped: other compilers' kernels need a real GPU.")
    needs = {"pycuda": shutil.which("nvcc"), "triton": importlib.util.find_spec("triton")}
    for name in filter(needs.get, needs):
        example = Path(__file__).parents[2] / "examples" / f"tunable_{name}.py"
        subprocess.run([sys.executable, example, args.db], check=True)

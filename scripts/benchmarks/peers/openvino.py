"""OpenVINO at its best for one request at a time. It is installed without its telemetry."""

from __future__ import annotations

from pathlib import Path

from registry import Target
from scripts.benchmarks.harness import Engine


def engine(path: Path, as_it_comes: bool = False, fixed: list[int] | None = None) -> Engine:
    """Floats stay `float32`. But `as_it_comes`, it takes `bfloat16` where the CPU has that.

    `fixed` is the shape of its only input.
    """
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": Target.host().threads,
        **({} if as_it_comes else {"INFERENCE_PRECISION_HINT": "f32"}),
    }
    core = openvino.Core()
    model = core.read_model(str(path))
    if fixed:
        model.reshape(fixed)
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())

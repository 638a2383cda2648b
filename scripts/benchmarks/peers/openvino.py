"""OpenVINO at its best for one request at a time. It is installed without its telemetry."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

import numpy as np


def compiled(
    path: str | os.PathLike[str], threads: int
) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
    """In `float32`, which it would otherwise trade for `bfloat16`."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(os.fspath(path), "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())

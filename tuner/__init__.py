"""Turns schedules into kernels, and finds good ones.

Each name is imported on first use, so that a program pays only for what it touches.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from registry import lazy

if TYPE_CHECKING:
    from tuner.build.compile import compile
    from tuner.build.loading import load
    from tuner.custom.triton_adapter import triton_autotune
    from tuner.custom.tunable import tunable
    from tuner.frontends.onnx.inference_session import InferenceSession
    from tuner.frontends.onnx.load import load_onnx
    from tuner.frontends.torch.export import from_torch
    from tuner.measure.verify import verify
    from tuner.planning.tune import tune
    from tuner.report.page import write_report
    from tuner.search.on_miss import tune_on_miss

__all__ = [
    "InferenceSession",
    "compile",
    "from_torch",
    "load",
    "load_onnx",
    "triton_autotune",
    "tunable",
    "tune",
    "tune_on_miss",
    "verify",
    "write_report",
]

_HOMES = {
    "InferenceSession": "frontends.onnx.inference_session",
    "compile": "build.compile",
    "from_torch": "frontends.torch.export",
    "load": "build.loading",
    "load_onnx": "frontends.onnx.load",
    "triton_autotune": "custom.triton_adapter",
    "tunable": "custom.tunable",
    "tune": "planning.tune",
    "tune_on_miss": "search.on_miss",
    "verify": "measure.verify",
    "write_report": "report.page",
}

lazy.export(__name__, _HOMES)

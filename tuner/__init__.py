"""Turns schedules into kernels, and finds good ones.

Each name is imported on first use, so that a program pays only for what it touches.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.cli.report.page import write_report
    from tuner.graph.compile import compile
    from tuner.graph.load import load_onnx
    from tuner.search.on_miss import tune_on_miss
    from tuner.search.tune import tune

__all__ = ["compile", "load_onnx", "tune", "tune_on_miss", "write_report"]

_HOMES = {
    "compile": "graph.compile",
    "load_onnx": "graph.load",
    "tune": "search.tune",
    "tune_on_miss": "search.on_miss",
    "write_report": "cli.report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tuner.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

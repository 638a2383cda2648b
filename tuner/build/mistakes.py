"""Names the way in for what people hand to `tune` and `compile` in place of a model."""

from __future__ import annotations

import os
import sys

from registry.errors import ArgumentError


def refuse_unloaded(given: object) -> None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(given, torch.nn.Module):
        raise ArgumentError(
            "a PyTorch module needs example inputs: give tuner.from_torch(module, example_args), "
            'or call torch.compile(module, backend="tunebook") inside `with dispatch(db) as '
            "block` and tune that block"
        )
    if isinstance(given, str | os.PathLike) and (path := str(given)).lower().endswith(".onnx"):
        raise ArgumentError(f"a model's file is read first: give tuner.load_onnx({path!r})")
    if callable(given) and callable(getattr(given, "tune", None)):
        raise ArgumentError("a tunable function tunes itself: call its .tune(db, *arguments)")

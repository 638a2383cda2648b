"""PyTorch's own ways to run a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config


def rivals(module: torch.nn.Module) -> dict[str, Callable[..., Any]]:
    # Dynamo reads the setting too, so an option is not enough. The function keeps its graph apart
    # from that of the other Inductor.
    frozen = torch._inductor.config.patch(freezing=True)(torch.compile(lambda *x: module(*x)))
    return {"eager": module, "Inductor": torch.compile(module), "frozen Inductor": frozen}

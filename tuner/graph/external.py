"""A step of a model that another runtime takes, because no kernel can be made of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from registry.workload import Tensor
from tuner.runtime.memory import Array


@dataclass(frozen=True, eq=False)
class ExternalStep:
    """Values go by name. It reads tensors, small arrays that may hold sizes, and as None what only
    that runtime understands. A dimension that first appears in its results takes their size."""

    name: str
    operator: str
    reason: str
    reads: Mapping[str, Tensor | Array | None]
    writes: Mapping[str, Tensor | None]
    original: Any  # The front end's own node

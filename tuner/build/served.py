"""What a compiled model tells of its plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from registry.store import Record


class ServedPlan(NamedTuple):
    """`kind` is "manual", "exact", "shared" or "default". `error` is None if it was never measured.
    `precisions` has that of each layer that a plan may lower. A saved model keeps no `record`."""

    kind: str
    error: float | None
    precisions: Mapping[str, str]
    explanation: str
    record: Record | None = None

    def explain(self) -> str:
        return self.explanation

    def __repr__(self) -> str:
        return (
            f"<Plan {self.kind}, error {'unknown' if self.error is None else f'{self.error:.3g}'}>"
        )

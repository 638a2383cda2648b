"""The plan that dispatch gave a model, and its explanation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from registry.dispatch.resolution import Kind, label
from registry.durations import duration

if TYPE_CHECKING:
    from registry.store import Record
    from registry.store.model_plan import ModelPlan
    from registry.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class PlanResolution:
    """`missed` says that there is a `max_error`, and that no search or pin has answered it."""

    kind: Kind
    name: str
    target: Target
    max_error: float | None
    plan: ModelPlan
    record: Record | None = None
    source: str | None = None
    missed: bool = False
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float | None:
        """None for a manual plan that was never measured."""
        return self.plan.error

    @property
    def precisions(self) -> Mapping[str, str]:
        return self.plan.precisions

    def without_calibration(self) -> PlanResolution:
        """For keeping, since a calibration can be tens of megabytes."""
        return replace(self, plan=replace(self.plan, calibration=None))

    def explain(self) -> str:
        """Which plan was served, where it came from, and what was passed over."""
        return "\n  ".join((f"{self.name} {self._asked()}", *self._verdict(), *self.notes))

    def explain_miss(self) -> str:
        return "\n  ".join((f"no plan for {self.name!r} {self._asked()}.", *self.notes))

    def __repr__(self) -> str:
        record = f", record {self.record.id[:8]}" if self.record else ""
        return f"<PlanResolution {self.kind} for {self.name!r} on {self.target}{record}>"

    def _asked(self) -> str:
        budget = (
            "without max_error" if self.max_error is None else f"at max_error={self.max_error:g}"
        )
        return f"on {self.target}, {budget}"

    def _verdict(self) -> Iterator[str]:
        if (record := self.record) is None:
            yield f"default: {'a miss, so ' * self.missed}the model runs at its own precision"
            return
        fastest = (
            "the fastest that is not lossy" if self.max_error is None else "the fastest allowed"
        )
        why = "pinned" if self.kind == "manual" else fastest
        yield f"{self.kind}: {label(record)} from {self.source}: {why}"
        if record.target_name != str(self.target):
            yield f"  made for {record.target_name}, and not timed here"
        yield f"  error: {'never measured' if self.error is None else format(self.error, '.3g')}"
        if record.seconds and self.plan.before:
            speedup = self.plan.before / record.seconds
            yield f"  time: {speedup:.2f}× as fast as the {duration(self.plan.before)} before"
        if self.plan.sizes:
            yield "  timed at: " + ", ".join(f"{k}={n}" for k, n in self.plan.sizes.items())
        yield f"  layers: {self.plan.summary()}"
        if self.missed:
            yield "No search on samples has been made for this target, so this is a miss."

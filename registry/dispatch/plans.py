"""Which plan a model gets under the dispatch blocks that are open.

Registries are asked in order, and schedule functions not at all. Within one, a pin that the budget
allows comes first, and then the fastest allowed plan. Only with a budget is a plan borrowed: a
lossy one of the same graph and weights, from the nearest target of the same kind. Strict blocks get
the same plans, and apply to their layers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from registry.dispatch.context import MissWarning, OnMiss, open_scope
from registry.dispatch.plan_resolution import PlanResolution as PlanResolution
from registry.dispatch.resolution import Kind
from registry.dispatch.sources import StoredSource, skip_damaged
from registry.errors import DispatchError, ScheduleError
from registry.store.frontier import allows, error_of, is_searched
from registry.store.model_plan import ModelPlan
from registry.target import Target
from registry.workload.model_key import ModelKey

if TYPE_CHECKING:
    from registry.store import Record

Admits = Callable[[ModelPlan], str | None]

# The models that have been told of a miss: by their objects' ids, or else by their names.
_told: set[int | str] = set()


@dataclass(frozen=True)
class PlanRequest:
    """The hashes are functions, since they take time and most registries need neither.

    `model` is the object that asks, which is warned of a miss only once. Without it, the name is.
    """

    name: str
    graph: Callable[[], str]
    weights: Callable[[], str]
    target: Target
    max_error: float | None
    model: object = None


def resolve_plan(request: PlanRequest, admits: Admits = lambda _: None) -> PlanResolution:
    """`admits` gives the reason why a plan cannot be used for this model, or None."""
    lookup = _Lookup(request, admits)
    if (scope := open_scope()) is None:
        lookup.notes.append("No dispatch block is open, so no registry was asked.")
        answer = lookup.answer((), share=False)
    else:
        stores = [source for source in scope.sources if isinstance(source, StoredSource)]
        answer = lookup.answer(stores, scope.share)
        for block in scope.listeners:
            block.note_plan(answer)
    if answer.missed:
        _after_miss(request, answer, scope.on_miss if scope else "default")
    return answer


class _Lookup:
    def __init__(self, request: PlanRequest, admits: Admits) -> None:
        self.notes: list[str] = []
        self._request, self._admits = request, admits
        self._graph, self._weights = map(functools.cache, (request.graph, request.weights))
        self._refused: set[str] = set()
        self._default = PlanResolution(
            "default", request.name, request.target, request.max_error, ModelPlan({})
        )

    def answer(self, stores: Sequence[StoredSource], share: bool) -> PlanResolution:
        """With a budget, a plan that no search on samples stands behind is only a last resort."""
        has_budget = self._request.max_error is not None
        places: list[tuple[StoredSource, ModelKey, Target]] = []
        fallback = None
        for store in stores:
            stored = self._places(store)
            places += [(store, key, target) for key, target in stored]
            own = self._own(store, stored[0][0]) if stored else None
            if own and not own.missed:
                return self._noted(own)
            fallback = fallback or own
        if has_budget and (shared := self._shared(places, share)):
            return self._noted(shared)
        return self._noted(fallback or dataclasses.replace(self._default, missed=has_budget))

    def _noted(self, answer: PlanResolution) -> PlanResolution:
        return dataclasses.replace(answer, notes=tuple(self.notes))

    def _places(self, store: StoredSource) -> list[tuple[ModelKey, Target]]:
        """This model's key in the store, with each target for which it has had plans."""
        plans = store.registry.plans
        alike = plans.of_graph(self._graph()) if plans.has_any() else []
        found = [(key, target) for key, target in alike if key.weights == self._weights()]
        if not found:
            others = " It has some for other weights, which only a search can use." * bool(alike)
            self.notes.append(f"No plan of this model is in {store}.{others}")
        return found

    def _own(self, store: StoredSource, key: ModelKey) -> PlanResolution | None:
        plans, target, max_error = (
            store.registry.plans,
            self._request.target,
            self._request.max_error,
        )
        self._refused.clear()  # Another store may have a sound copy of the same record.
        for pin in filter(self._is_readable, plans.pins(key, target)[:1]):
            if not allows(max_error, pin):
                why = "it is lossy" if max_error is None else f"its error is {error_of(pin):.3g}"
                self.notes.append(f"The pinned plan {pin.id[:8]} is passed over: {why}.")
            elif answer := self._offer("manual", store, pin):
                return answer
        stored = [x for each in target.serving for x in plans.stored(key, each)]
        stored = [x for x in stored if self._is_readable(x)]
        for record in (x for x in stored if x.score and allows(max_error, x)):
            if answer := self._offer("exact", store, record):
                self._note_faster(record, stored)
                usable = (x for x in stored if x.id not in self._refused)
                is_enough = (
                    max_error is None or answer.plan.is_lossy or any(map(is_searched, usable))
                )
                return dataclasses.replace(answer, missed=not is_enough)
        self.notes.append(f"No usable plan for this target is in {store}.")
        self._note_faster(None, stored)
        return None

    def _shared(
        self, places: Sequence[tuple[StoredSource, ModelKey, Target]], share: bool
    ) -> PlanResolution | None:
        target = self._request.target
        lenders = [
            x for x in places if x[2] not in target.serving and target.tier(x[2]) is not None
        ]
        if lenders and not share:
            self.notes.append("Sharing is turned off.")
            return None
        for store, key, other in sorted(lenders, key=lambda x: target.remoteness(x[2])):
            self._refused.clear()
            for record in self._on_loan(store, key, other):
                if answer := self._offer("shared", store, record):
                    return answer
        return None

    def _on_loan(self, store: StoredSource, key: ModelKey, target: Target) -> Iterator[Record]:
        """Errors hold on any machine. The choices of a plan that is not lossy do not."""
        plans, max_error = store.registry.plans, self._request.max_error
        for record in (*reversed(plans.frontier(key, target)), *plans.pins(key, target)[:1]):
            is_lossy = self._is_readable(record) and record.outline.is_lossy
            if is_lossy and max_error is not None and error_of(record) <= max_error:
                yield record

    def _offer(self, kind: Kind, store: StoredSource, record: Record) -> PlanResolution | None:
        if record.id in self._refused:
            return None
        try:
            plan = store.registry.plans.plan(record) if record.outline.is_lossy else record.plan
        except ScheduleError as error:
            self._skip(record, error)
            return None
        if reason := self._admits(plan):
            self._refused.add(record.id)
            self.notes.append(f"Plan {record.id[:8]} is passed over: {reason.rstrip('.')}.")
            return None
        found: dict[str, Any] = {"plan": plan, "record": record, "source": str(store)}
        return dataclasses.replace(self._default, kind=kind, **found)

    def _is_readable(self, record: Record) -> bool:
        try:
            _ = record.outline
        except ScheduleError as error:
            self._skip(record, error)
            return False
        return True

    def _skip(self, record: Record, error: ScheduleError) -> None:
        if record.id not in self._refused:
            self._refused.add(record.id)
            skip_damaged(record, error, self.notes)

    def _note_faster(self, served: Record | None, stored: Sequence[Record]) -> None:
        """Say how much more error the next faster plan would take."""
        ahead = stored[: stored.index(served)] if served else stored
        max_error = self._request.max_error
        barred = (x for x in ahead if x.score and x.outline.error and not allows(max_error, x))
        if nearest := min(barred, key=error_of, default=None):
            budget = _rounded_up(error_of(nearest))
            self.notes.append(f"With max_error={budget}, plan {nearest.id[:8]} is allowed.")


def _rounded_up(error: float) -> str:
    """To three digits, and so that the plan is within what is printed."""
    return next(text for x in (error, error * 1.01) if float(text := f"{x:.3g}") >= error)


def _after_miss(request: PlanRequest, miss: PlanResolution, on_miss: OnMiss) -> None:
    """A function that handles misses is not asked: it has no samples to search with."""
    advice = (
        "To get one, call tuner.tune(model, db, samples=...) or run `tunebook tune MODEL "
        f"--max-error {request.max_error:g} --samples FILE.npz`, and compile under dispatch(db)."
    )
    if on_miss == "error":
        raise DispatchError(f"{miss.explain_miss()}\n{advice}")
    if _is_first_miss(request) or on_miss == "warn":
        message = f"{miss.explain_miss()}\nThe model runs at its own precision. {advice}"
        warnings.warn(message, MissWarning, stacklevel=4)


def _is_first_miss(request: PlanRequest) -> bool:
    who: int | str = request.name
    with contextlib.suppress(TypeError):  # Only an object that can be watched goes by its id.
        weakref.ref(request.model)
        who = id(request.model)
    if who in _told:
        return False
    _told.add(who)
    if isinstance(who, int):
        weakref.finalize(request.model, _told.discard, who)
    return True

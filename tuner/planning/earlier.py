"""What earlier searches have stored of a model, which another need not find again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from registry.errors import ScheduleError
from registry.store import Record
from registry.store.model_plan import Calibration, ModelPlan
from tuner.build.plans import OWN, Assignment, assignment_of, chains_in, fault_in
from tuner.graph.sites import Site, sites_of
from tuner.planning.model_search import ModelSearch


@dataclass
class Earlier:
    """All but the last two fields are from the samples of this `digest`.

    `errors` are from any target, and `records` and `budgets` from this one. `others` are this
    target's plans from other samples. `borrowed` has the errors of a relative's sites.
    """

    digest: str
    calibration: Calibration = field(default_factory=lambda: Calibration({}, {}))
    errors: dict[Assignment, float] = field(default_factory=dict)
    records: dict[Assignment, Record] = field(default_factory=dict)
    budgets: list[float] = field(default_factory=list)
    sizes: Mapping[str, int] = field(default_factory=dict)
    others: list[Record] = field(default_factory=list)
    borrowed: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def arithmetics(self) -> list[str]:
        return sorted({x for assignment in self.errors for x in assignment} - {OWN})


def earlier_work(search: ModelSearch, digest: str | None) -> Earlier | None:
    """Without a digest, that of the nearest search of these weights. None if there was none."""
    assert search.model.graph is not None
    sites, db = sites_of(search.model.graph), search.db
    own, relatives = search.stored(), db.plans.relatives(search.key, search.target)
    abroad = [x for key, _, x in relatives if key.hash == search.key.hash]
    fitting = [x for x in (*own, *abroad) if _samples(x) and not fault_in(x.plan, sites)]
    if (digest := digest or next(map(_samples, fitting), None)) is None:
        return None
    found, current = Earlier(digest), [x for x in fitting if _samples(x) == digest]
    alike = [x for x in current if not chains_in(x.plan)]  # Fused layers hide their sites' times.
    for plan in _progress(search, alike, sites):
        found.calibration, found.sizes = _renamed(plan, sites), plan.sizes
        found.budgets = _budgets(plan)
        break
    for record in reversed(alike):
        found.errors[assignment_of(record.plan)] = record.plan.error or 0
        if record in own:
            found.records[assignment_of(record.plan)] = record
    if not found.records:  # Other times make another plan the fastest within the user's budget.
        found.budgets = [x for x in found.budgets if x != search.model.graph.max_error]
    found.others = [x for x in own if x not in current]
    lenders = _progress(search, [*own, *(x for _, _, x in relatives)], sites)
    found.borrowed = next(filter(None, (_renamed(x, sites).errors for x in lenders)), {})
    return found


def _samples(record: Record) -> str:
    return str(record.plan.choices.get("samples", ""))


def _progress(
    search: ModelSearch, records: Sequence[Record], sites: Sequence[Site]
) -> Iterator[ModelPlan]:
    for record in (x for x in records if "budgets" in x.plan.choices and x.outline.calibration):
        with contextlib.suppress(ScheduleError):
            if not fault_in(plan := search.db.plans.plan(record), sites):
                yield plan


def _budgets(plan: ModelPlan) -> list[float]:
    with contextlib.suppress(ValueError):
        return [float(x) for x in str(plan.choices["budgets"]).split()]
    return []


def _renamed(plan: ModelPlan, sites: Sequence[Site]) -> Calibration:
    """The same graph may have other names for its nodes."""
    names = dict(zip(plan.precisions, (site.name for site in sites), strict=True))
    old = plan.calibration or Calibration({}, {})
    statistics = {names[x]: each for x, each in old.statistics.items() if x in names}
    errors = {
        a: {names[x]: e for x, e in own.items() if x in names} for a, own in old.errors.items()
    }
    return Calibration(statistics, errors)

"""The search for a model's frontier: the fastest mixture of precisions within each error.

    time the model with all its sites in each arithmetic  ->  each site's time in each
    switch one site at a time to a narrow arithmetic      ->  each site's error
    solve the knapsack for a budget, judge the whole model on the samples, and correct

Each step is stored as it ends, so a later search goes on from there. The plan without any loss
carries what is not yet part of another: the calibration, and the budgets that are done.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from registry.store import Record
from registry.store.model_plan import Calibration, ModelPlan
from tuner.build import plans
from tuner.build.compiled import CompiledModel
from tuner.build.plans import OWN, Assignment, precision_of
from tuner.graph.assemble import remade
from tuner.graph.graph import Graph
from tuner.graph.sites import sites_of
from tuner.planning import knapsack, probes
from tuner.planning.arithmetics import CALIBRATED, worth_trying
from tuner.planning.earlier import Earlier
from tuner.planning.errors import Accept, Judge, Verdict
from tuner.planning.model_search import ModelSearch
from tuner.planning.samples import Sample, Samples
from tuner.planning.times import SiteTimes, scaled, timed, total

_BUDGETS = (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1)
_AIM, _NEAR = 0.9, 0.7  # Shares of a budget: where to aim, and what is not worth another try.
_TRIES = 5
_LAYERS_SHARE = 0.15  # Of the time, which only the user's own budget may take from tuning layers
_PROBING_SHARE, _PROBED_SAMPLES = 0.3, 4
_NEGLIGIBLE = 0.25  # An arithmetic whose whole error is this share of the budget is not probed.
_LEAST_SAVING = 0.03  # Of the model's time. Nor is one that could save less.
_LEAST_ERROR = 1e-6


class PrecisionSearch:
    """Without `samples` it only times what another target has found, on the `usual` inputs."""

    def __init__(
        self,
        search: ModelSearch,
        earlier: Earlier,
        samples: Samples | None,
        usual: Sequence[Sample],
        accept: Accept | None,
    ) -> None:
        model = search.model
        assert model.graph is not None and model.graph.max_error is not None
        self._search, self._earlier, self._graph = search, earlier, model.graph
        self._samples, self._usual, self._budget = samples, usual, model.graph.max_error
        self._sites, started = sites_of(model.graph), time.monotonic()
        self._kept_back = _LAYERS_SHARE * min(search.seconds_left, 1e9)
        self._tried = worth_trying(model, search.target, usual[0].sizes)
        self._own = search.compile(model)
        self._judge = samples and Judge(self._own, samples.held_out, samples.seen, accept)
        self._step_seconds = time.monotonic() - started  # What one more model costs
        self._calibration, self._done = earlier.calibration, set(earlier.budgets)
        self._verdicts = {} if accept else {x: Verdict(e) for x, e in earlier.errors.items()}
        self._verdicts[self._uniform(OWN)] = Verdict(0.0)
        self._records, self._is_vetoing = dict(earlier.records), accept is not None
        base = self._records.get(self._uniform(OWN))
        own = base.plan.layers if base else timed([self._own], usual)[0]
        self._times = SiteTimes(self._sites, own)

    def run(self) -> None:
        self._rescale_others()
        self._store_progress()
        for arithmetic in self._tried if self._samples else self._earlier.arithmetics:
            if self._uniform(arithmetic) != self._uniform(OWN):
                self._time(arithmetic)
        for assignment in self._earlier.errors.keys() - self._records.keys():
            if assignment in self._verdicts and self._times.layers.keys() >= set(assignment):
                self._store(assignment)
        if self._samples:
            self._probe(self._samples)
            self._meet_budgets()
            self._judge_others()

    @property
    def _has_time(self) -> bool:
        return self._search.seconds_left > self._step_seconds

    def _uniform(self, arithmetic: str) -> Assignment:
        return tuple(arithmetic if arithmetic in x.arithmetics else OWN for x in self._sites)

    def _time(self, arithmetic: str) -> None:
        assignment = self._uniform(arithmetic)
        if (record := self._records.get(assignment)) and assignment in self._verdicts:
            return self._times.add(arithmetic, record.plan.layers)
        if not (self._has_time or (len(self._times.layers) == 1 and self._search.seconds_left > 0)):
            return None
        if arithmetic in CALIBRATED and self._samples:
            self._observe(self._samples)
        self._search.say(f"timing it in {precision_of(arithmetic)}")
        run = self._compiled(assignment)
        own, narrow = timed([self._own, run], self._usual)
        self._times.add(arithmetic, scaled(narrow, total(self._times.own) / total(own)))
        if assignment not in self._verdicts and self._judge:
            self._verdicts[assignment] = self._judge.verdict(run)
        if assignment not in self._earlier.errors:
            self._done.clear()  # Those budgets were met without this choice.
        return self._store(assignment) if assignment in self._verdicts else None

    def _observe(self, samples: Samples) -> None:
        if not self._calibration.statistics:
            self._search.say(f"observing its layers on {len(samples.seen)} samples")
            statistics = probes.observed(
                self._graph, self._sites, samples.seen, self._compile, "int4" in self._tried
            )
            self._calibration = Calibration(statistics, self._calibration.errors)
            self._store_progress()

    def _probe(self, samples: Samples) -> None:
        """The coarsest first."""
        for arithmetic in reversed([x for x in self._times.layers if x != OWN]):
            statistics, errors = self._calibration.statistics, self._calibration.errors
            is_known = precision_of(arithmetic) in map(precision_of, errors)
            is_slight = self._verdicts[self._uniform(arithmetic)].error < _NEGLIGIBLE * self._budget
            matters = self._saves(arithmetic) if arithmetic in CALIBRATED else not is_slight
            if self._has_time and not is_known and matters:
                found = self._site_errors(arithmetic, samples)
                self._calibration = Calibration(statistics, {**errors, arithmetic: found})
                self._done.clear()
                self._store_progress()

    def _saves(self, arithmetic: str) -> bool:
        """Whether it is worth its error anywhere, beside the arithmetics that are more accurate."""
        known = list(self._times.layers)
        finer, saved = known[: known.index(arithmetic)], 0.0
        for n, site in enumerate(self._sites):
            if arithmetic in site.arithmetics:
                rival = min(self._times.seconds(n, x) for x in finer)
                saved += max(rival - self._times.seconds(n, arithmetic), 0)
        return saved > _LEAST_SAVING * total(self._times.own)

    def _site_errors(self, arithmetic: str, samples: Samples) -> Mapping[str, float]:
        """Where time is short, a relative's stand in."""
        affordable = _PROBING_SHARE * self._search.seconds_left / (2 * total(self._times.own))
        runs = int(min(affordable, _PROBED_SAMPLES * len(self._sites)))
        if runs < len(self._sites) and arithmetic in self._earlier.borrowed:
            return self._earlier.borrowed[arithmetic]
        self._search.say(f"measuring each layer's error in {precision_of(arithmetic)}")
        chosen = plans.narrowings(self._sites, self._plan(self._uniform(arithmetic)))
        return probes.Switches(self._graph, chosen, self._compile).errors(samples.seen, runs)

    def _meet_budgets(self) -> None:
        """The user's, and then the usual ones, the nearest first."""
        others = sorted(_BUDGETS, key=lambda x: abs(math.log(x / (self._budget or _LEAST_ERROR))))
        for budget in dict.fromkeys([self._budget, *others]):
            is_own = budget == self._budget
            if budget not in self._done or (is_own and self._is_vetoing):
                if not self._meet(budget, _TRIES if is_own else 2):
                    return
                self._done.add(budget)
                self._store_progress()

    def _meet(self, budget: float, tries: int) -> bool:
        """False if the time ran out. Errors add up only roughly as squares, so each verdict moves
        the aim, between the highest prediction that has held and the lowest that has not."""
        options, low, high = self._options(), 0.0, math.inf
        aim = _AIM * budget / self._underestimate(options, budget)
        for _ in range(tries):
            assignment, predicted = knapsack.fastest(options, aim)
            if assignment not in self._verdicts:
                needed = 0 if budget == self._budget else self._kept_back + self._step_seconds
                if self._search.seconds_left < needed + self._step_seconds / 2:
                    return False
                assert self._judge is not None
                started = time.monotonic()
                self._verdicts[assignment] = self._judge.verdict(self._compiled(assignment))
                self._step_seconds = time.monotonic() - started
            if assignment not in self._records:
                self._store(assignment)
            error, is_accepted = self._verdicts[assignment]
            if not is_accepted or error > budget:
                high = predicted
            elif error >= _NEAR * budget or predicted <= low or budget != self._budget:
                break
            else:
                low = predicted
            aim = predicted * _AIM * budget / max(error, _LEAST_ERROR) if is_accepted else 0
            aim = aim if low < aim < _AIM * high else (low + high) / 2
        return True

    def _options(self) -> list[list[knapsack.Option]]:
        errors = {x: self._errors_in(x) for x in self._times.layers}
        return [
            [
                knapsack.Option(own[n] ** 2, self._times.seconds(n, arithmetic), arithmetic)
                for arithmetic, own in errors.items()
                if arithmetic in (OWN, *site.arithmetics)
            ]
            for n, site in enumerate(self._sites)
        ]

    def _errors_in(self, arithmetic: str) -> list[float]:
        """For each site. One that was not probed has its whole error dealt out as another's is."""
        measured = self._calibration.errors
        if arithmetic == OWN or arithmetic in measured:
            own = measured.get(arithmetic, {})
            return [
                max(own.get(x.name, 1), _LEAST_ERROR) * (arithmetic != OWN) for x in self._sites
            ]
        like = next(iter(measured.values()), {})
        usual = sum(like.values()) / len(like) if like else 1
        shares = [
            like.get(x.name, usual) + _LEAST_ERROR if arithmetic in x.arithmetics else 0
            for x in self._sites
        ]
        whole = min(max(self._verdicts[self._uniform(arithmetic)].error, _LEAST_ERROR), 1)
        return [share * whole / math.hypot(*shares) for share in shares]

    def _underestimate(self, options: Sequence[Sequence[knapsack.Option]], budget: float) -> float:
        """The measured error over the predicted one, of the plan that is nearest to the budget."""

        def ratios() -> Iterator[tuple[float, float]]:
            squares = [{x.arithmetic: x.square for x in own} for own in options]
            for assignment, (error, _) in self._verdicts.items():
                if _LEAST_ERROR < error < math.inf and self._times.layers.keys() >= set(assignment):
                    predicted = (
                        sum(own[x] for own, x in zip(squares, assignment, strict=True)) ** 0.5
                    )
                    if predicted and not (len(set(assignment) - {OWN}) == 1 and error < budget / 2):
                        yield abs(math.log(error / (budget or _LEAST_ERROR))), error / predicted

        return min(ratios(), default=(0, 1))[1]

    def _rescale_others(self) -> None:
        """Plans that were timed on other samples keep their speed-ups, so that all compare."""
        for record in self._earlier.others:
            plan = self._search.db.plans.plan(record)
            layers = scaled(plan.layers, (before := total(self._times.own)) / (plan.before or 1))
            self._search.commit(
                replace(plan, layers=layers, before=before, sizes=self._usual[0].sizes), [record]
            )

    def _judge_others(self) -> None:
        """The plan that is served must hold on these samples too, and be accepted."""
        assert self._judge is not None
        held = {x.id for assignment, x in self._records.items() if self._holds(assignment)}
        while (answer := self._search.served()).kind == "exact" and answer.plan.is_lossy:
            record = answer.record
            if record is None or record.id in held or record.target != self._search.target:
                return
            run = self._search.compile(plans.planned(self._search.model, answer.plan))
            error, is_accepted = self._judge.verdict(run)
            if not is_accepted:
                self._store_progress(record)
            else:
                plan = replace(answer.plan, error=max(error, answer.error or 0))
                held.add(self._search.commit(plan, [record]).id)

    def _holds(self, assignment: Assignment) -> bool:
        return assignment in self._verdicts and self._verdicts[assignment].is_accepted

    def _plan(self, assignment: Assignment) -> ModelPlan:
        is_calibrated = not set(assignment).isdisjoint(CALIBRATED)
        return plans.plan_of(self._sites, assignment, self._calibration if is_calibrated else None)

    def _compile(self, graph: Graph) -> CompiledModel:
        return self._search.compile(remade(self._search.model, graph))

    def _compiled(self, assignment: Assignment) -> CompiledModel:
        return self._search.compile(plans.planned(self._search.model, self._plan(assignment)))

    def _measured(self, assignment: Assignment) -> ModelPlan:
        plan = self._plan(assignment)
        return replace(
            plan,
            choices={**plan.choices, "samples": self._earlier.digest},
            error=self._verdicts[assignment].error,
            sizes=self._usual[0].sizes,
            before=total(self._times.own),
            layers=self._times.of_plan(assignment),
        )

    def _store(self, assignment: Assignment) -> None:
        error, is_accepted = self._verdicts[assignment]
        old = [x] if (x := self._records.pop(assignment, None)) else []
        if not is_accepted:
            self._search.say(f"a plan with an error of {error:.2g} was not accepted")
            return self._store_progress(*old) if old else None
        self._records[assignment] = self._search.commit(plan := self._measured(assignment), old)
        speed = total(self._times.own) / max(total(plan.layers), 1e-9)
        return self._search.say(f"{speed:.2f}× at an error of {error:.2g}, with {plan.summary()}")

    def _store_progress(self, *refused: Record) -> None:
        plan = self._measured(own := self._uniform(OWN))
        old = [x] if (x := self._records.get(own)) else []
        plan = self._search.db.plans.plan(x) if x else plan
        choices = {**plan.choices, "budgets": " ".join(map(repr, sorted(self._done)))}
        new = replace(plan, choices=choices, calibration=self._calibration)
        if new != plan or refused or not old:
            self._records[own] = self._search.commit(new, [*old, *refused])

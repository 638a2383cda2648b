"""Confirms the winners of the layer search inside their model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from registry.dispatch import Resolution
from registry.store import Record, Registry
from registry.store.model_plan import LayerShare
from registry.store.record import compact_json
from tuner.build.compiled import CompiledModel
from tuner.build.plans import OWN
from tuner.measure import scores
from tuner.measure.contention import NoiseGuard
from tuner.measure.timing import Timing
from tuner.planning.samples import Sample
from tuner.planning.times import Shares, profile_in_turns, workload_hashes
from tuner.runtime.memory import Array

ROUNDS = 7


class ModelRace:
    """Two compilations of one model take turns."""

    def __init__(self, old: CompiledModel, new: CompiledModel, sample: Sample) -> None:
        race, _ = profile_in_turns([old, new], [sample])
        guard = NoiseGuard()
        rounds = [guard.take(race.__next__) for _ in range(ROUNDS)]
        profiles = [[own for (own,) in takes[-1]] for takes, _ in rounds]
        self.is_disturbed = sum(disturbed for _, disturbed in rounds) > ROUNDS // 3
        self._answers: dict[object, tuple[Resolution, Resolution]] = {}
        # For each task: its layers' seconds in each round, before and now.
        self._seconds = defaultdict[object, Array](lambda: np.zeros((ROUNDS, 2)))
        self._layers, self._keys = Counter[object](), list[object]()
        self._undone: set[object] = set()
        rows = profiles[0][1]
        self._shares = list(zip(rows, workload_hashes(new, rows, sample.sizes), strict=True))
        for number, pair in enumerate(profiles):
            for position, (a, b) in enumerate(zip(*pair, strict=True)):
                key: object = position
                if isinstance(a.resolution, Resolution) and isinstance(b.resolution, Resolution):
                    self._answers[key := b.resolution.task.workload] = a.resolution, b.resolution
                self._seconds[key][number] += max(a.seconds, 1e-9), max(b.seconds, 1e-9)
                self._layers[key] += number == 0
                self._keys += [key] * (number == 0)
        changed = {
            key for key, (a, b) in self._answers.items() if a.schedule.trace != b.schedule.trace
        }
        for key in self._seconds.keys() - changed:  # Any difference there is noise.
            self._seconds[key][:] = self._seconds[key].min(axis=1, keepdims=True)
        self.is_changed = bool(changed)

    def settle(self, db: Registry, runs: Mapping[str, str | None]) -> None:
        """Store each winner's time in the model, and put back what it does not beat there."""
        for key, (old, new) in self._answers.items():
            winner, run = new.record, runs.get(new.task.workload.hash)
            if self.is_disturbed or new.kind != "exact" or not (run and winner and winner.score):
                continue
            ratio = float(np.median(self._seconds[key][:, 1] / self._seconds[key][:, 0]))
            then, now = (self._total(key, side) / self._layers[key] for side in (0, 1))
            raced = {winner: Timing(now, ratio)}
            if ratio > 1 and (former := _former_record(db, old, winner)):
                raced[former] = Timing(then, 1)
                self._undone.add(key)
            # As the anchor, the winner stays ahead of the records that were not in the model.
            for record, score in scores.race_scores(raced, [winner]).items():
                scores.store(db, run, record, raced[record], score)

    def shares(self, is_after: bool) -> Shares:
        """The layers' times, before or as they are settled."""

        def seconds(key: object) -> float:
            return self._total(key, int(is_after and key not in self._undone)) / self._layers[key]

        pairs = zip(self._keys, self._shares, strict=True)
        return tuple(LayerShare(row.name, seconds(key), OWN, each) for key, (row, each) in pairs)

    def _total(self, key: object, side: int) -> float:
        """The least time before (`side` 0) or now (1), since interference only adds time."""
        return float(self._seconds[key][:, side].min())


def _former_record(db: Registry, answer: Resolution, winner: Record) -> Record | None:
    """The record of the schedule that was served before, unless that is the winner."""
    trace = compact_json(answer.schedule.steps.trace)
    found = (x for x in db.history(answer.task) if x.trace_json == trace and x.score)
    return None if trace == winner.trace_json else next(found, None)

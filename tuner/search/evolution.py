"""Chooses what to measure next: evolution under the cost model, and coordinate descent.

Running the rules costs a tenth of a trial, so offspring pass two sieves. Many are bred as bare
decisions and screened; the promising ones are derived and scored on their features; and those that
are not measured wait in a pool, to be scored again as the model learns.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from registry.schedule import Schedule
from tuner.search.leaderboard import Entry, Leaderboard
from tuner.search.learning.cost_model import Predictor
from tuner.search.learning.features import decision_features
from tuner.search.space import (
    Candidate,
    Decisions,
    Space,
    alternatives,
    crossed,
    mutated,
    neighbours,
)

# For each trial:
_BRED, _DERIVED, _SAMPLED = 24, 2.5, 0.5
_FIRST_SAMPLED = 2  # Before anything is known, look far from the default too.
_POOL = 96
_PARENTS, _NICHES = 5, 3
_LAST_SAMPLES = 120  # The space counts as exhausted when so many in a row bring nothing new.
# In turn, how much predicted speed each place in a batch gives up for decisions rarely tried.
_CURIOSITY = (0.0, 0.05, 0.0, 0.15, 0.0, 0.05, 0.1, 0.4)


class Evolution:
    def __init__(self, space: Space, leaderboard: Leaderboard, rng: random.Random) -> None:
        self._space, self._leaderboard, self._rng = space, leaderboard, rng
        self._pool: dict[bytes, Candidate] = {}
        self._derived: set[int] = set()
        self._parents: dict[bytes, Schedule] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        for entry in leaderboard.entries:
            self._uses.update(_genes(entry.record.decisions))

    def propose(
        self, count: int, model: Predictor, seeds: Sequence[Candidate], *, descend: bool
    ) -> list[Candidate]:
        """Up to `count` untried programs, seeds first. None means that the space is exhausted."""
        self._pool = {k: c for k, c in self._pool.items() if k not in self._leaderboard.tried}
        batch = self._choose(self._admit(seeds), (count + 1) // 2, model, curious=False)
        parents = self._breeders(seeds)
        if descend and parents and parents[0].choices:
            steps = self._admit(self._derive(neighbours(parents[0]), 3 * count, model))
            waiting = [c for c in self._pool.values() if _one_apart(c.schedule, parents[0])]
            most = count - len(batch) - count // 4
            batch += self._choose([*steps, *waiting], most, model, curious=False)
        self._grow(parents, count - len(batch), model)
        batch += self._choose(list(self._pool.values()), count - len(batch), model, curious=True)
        self._pool = {c.fingerprint: c for c in _best(self._pool.values(), model)[:_POOL]}
        return batch

    def free_memory(self) -> None:
        """Let go of what takes memory, while other tasks have their turn."""
        self._pool, self._parents, self._derived = {}, {}, set()

    def _breeders(self, seeds: Sequence[Candidate]) -> list[Schedule]:
        """The leaders, and the best of other kinds of schedule, which may yet overtake them."""
        ranked = self._leaderboard.ranked()[:64]
        niches: dict[frozenset[str], Entry] = {}
        for entry in ranked:
            niches.setdefault(frozenset(entry.record.decisions), entry)
        chosen = dict.fromkeys([*ranked[:_PARENTS], *list(niches.values())[: _NICHES + 1]])
        self._parents = {e.fingerprint: self._parent(e) for e in chosen}
        return [*self._parents.values(), *(seed.schedule for seed in seeds[:_PARENTS])]

    def _parent(self, entry: Entry) -> Schedule:
        """The entry's schedule with its rules' choices, if today's rules still make it."""
        if entry.fingerprint in self._parents:
            return self._parents[entry.fingerprint]
        again = self._space.derive(entry.record.decisions)
        same = again is not None and again.fingerprint == entry.fingerprint
        return again.schedule if again and same else entry.schedule

    def _grow(self, parents: list[Schedule], count: int, model: Predictor) -> None:
        rng, space = self._rng, self._space
        early = len(self._leaderboard.tried) < 24
        samples = math.ceil(count * (_FIRST_SAMPLED if early else _SAMPLED))
        self._admit(space.sample(rng) for _ in range(samples))
        if early and parents:
            self._admit(self._derive(alternatives(parents[0]), 3 * count, model))
        hopefuls = [c.schedule for c in _best(self._pool.values(), model)[:2]]
        by_hand = [parent for parent in parents[:_PARENTS] if not parent.choices]
        self._admit(space.resized(parent, rng) for parent in by_hand for _ in range(count // 4 + 1))
        if by_rule := [parent for parent in (*parents, *hopefuls) if parent.choices]:
            weights = [1 / (rank + 2) for rank in range(len(by_rule))]
            offspring = [
                crossed(parent.decisions, rng.choice(by_rule).decisions, rng)
                if rng.random() < 0.2
                else mutated(parent, rng)
                for parent in rng.choices(by_rule, weights, k=_BRED * count)
            ]
            self._admit(self._derive(offspring, math.ceil(_DERIVED * count), model))
        if not self._pool:
            self._derived.clear()  # Some may have been dropped from the pool, untried.
            near = (space.derive(d) for parent in by_rule for d in neighbours(parent))
            far = (space.sample(rng) for _ in range(_LAST_SAMPLES))
            for candidate in itertools.chain(itertools.islice(near, _LAST_SAMPLES), far):
                if self._admit([candidate]) and len(self._pool) >= count:
                    break

    def _derive(
        self, offspring: Iterable[Decisions], count: int, model: Predictor
    ) -> list[Candidate | None]:
        """Run the rules on the most promising, and on a few others: the screen is rough."""
        new = {
            key: d for d in offspring if (key := hash(frozenset(_genes(d)))) not in self._derived
        }
        keys = list(new)
        if len(keys) > count:
            order = np.argsort(-model.screen(decision_features(list(new.values()))), kind="stable")
            keys = list(dict.fromkeys([*keys[: count // 3], *(keys[n] for n in order)]))[:count]
        self._derived.update(keys)
        return [self._space.derive(new[key]) for key in keys]

    def _admit(self, candidates: Iterable[Candidate | None]) -> list[Candidate]:
        """Put the untried candidates in the pool, and return them."""
        untried = (c for c in candidates if c and c.fingerprint not in self._leaderboard.tried)
        return [self._pool.setdefault(candidate.fingerprint, candidate) for candidate in untried]

    def _choose(
        self, offered: list[Candidate], count: int, model: Predictor, *, curious: bool
    ) -> list[Candidate]:
        """Take the best out of the pool, one by one."""
        left = list(dict.fromkeys(offered))
        speeds = _speeds(left, model)
        genes = {candidate: _genes(candidate.schedule.decisions) for candidate in left}
        chosen: list[Candidate] = []
        while left and len(chosen) < count:
            curiosity = _CURIOSITY[len(chosen) % len(_CURIOSITY)] if curious else 0
            worth = [speeds[c] + (curiosity and curiosity * self._novelty(genes[c])) for c in left]
            best = left.pop(worth.index(max(worth)))
            self._uses.update(genes[best])
            self._pool.pop(best.fingerprint)
            self._leaderboard.tried.add(best.fingerprint)
            chosen.append(best)
        return chosen

    def _novelty(self, genes: list[tuple[str, str]]) -> float:
        return 1 / math.sqrt(1 + min((self._uses[gene] for gene in genes), default=8))


def _genes(decisions: Decisions) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in decisions.items()]


def _one_apart(a: Schedule, b: Schedule) -> bool:
    return sum(b.decisions.get(name, value) != value for name, value in a.decisions.items()) == 1


def _speeds(candidates: Iterable[Candidate], model: Predictor) -> dict[Candidate, float]:
    listed = list(candidates)
    rows = np.array([candidate.features for candidate in listed])
    return dict(zip(listed, model(rows), strict=True)) if listed else {}


def _best(candidates: Iterable[Candidate], model: Predictor) -> list[Candidate]:
    speeds = _speeds(candidates, model)
    return sorted(speeds, key=lambda candidate: -speeds[candidate])

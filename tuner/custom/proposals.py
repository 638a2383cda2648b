"""Chooses the next configuration to try, with trees that learn from this task and others."""

from __future__ import annotations

import itertools
import math
import numbers
import random
from collections.abc import Mapping, Sequence

import numpy as np

from tuner.custom.space import Point, Space
from tuner.search.learning.cost_model import Speeds, Trees, ridge
from tuner.search.learning.features import Rows

Scores = Mapping[Point, float | None]  # None is a failure.

_LEAST_TO_LEARN = 10
_FIRST_RANDOM = 10
_SAMPLED, _PARENTS = 2000, 4
_MOST_PAIRED = 8
_OWN_FROM = 6  # From so many trials on, its own trees correct the relatives' predictions.
_PULL = 1.0  # How strongly the blend prefers the trees that were trained on all relatives
# Squared ranks stress the fastest trials, but plain ones carry over better from relatives.
_POWER, _POWER_IF_TAUGHT = 2, 1


class Proposer:
    """`others` has the trials of other sizes, versions and machines, the nearest first."""

    def __init__(self, space: Space, others: Sequence[Scores], rng: random.Random) -> None:
        self._space, self._rng, self._features = space, rng, _Features(space)
        self._seeds = [best for scores in others for best in _leaders(scores, 1)]
        taught = [scores for scores in others if len(scores) >= _LEAST_TO_LEARN]
        examples = [(self._features(list(x)), _speeds(x, _POWER_IF_TAUGHT)) for x in taught]
        if len(examples) > 1:
            rows, speeds = (np.concatenate(each) for each in zip(*examples, strict=True))
            examples = [(rows, speeds), *examples]
        self._priors = [Trees(rows, y, 0.2 + y, count=80, leaves=16) for rows, y in examples]
        self._listed = None if space.points is None else self._described(space.points)

    def next(self, own: Scores) -> Point | None:
        """None once the space is exhausted."""
        space = self._space
        for point in (space.first, *self._seeds):
            if point not in own:
                return point
        near = {x for leader in _leaders(own, _PARENTS) for x in space.neighbours(leader)}
        points, rows, priors = self._listed or self._described(
            [*sorted(near), *space.sample(_SAMPLED, self._rng)]
        )
        if not (untried := [n for n, point in enumerate(points) if point not in own]):
            return None
        if not any(own.values()) or (not self._priors and len(own) < _FIRST_RANDOM):
            return points[self._rng.choice(untried)]
        if len(own) % 2 == 0 and len(own) > _FIRST_RANDOM:  # Every other trial is one step away.
            closest = set(space.neighbours(_leaders(own, 1)[0]))
            untried = [n for n in untried if points[n] in closest] or untried
        guesses = self._guesses(own, rows[untried], priors[untried])
        best = np.flatnonzero(guesses >= guesses.max() - 1e-9)
        return points[untried[self._rng.choice(best.tolist())]]

    def _guesses(self, own: Scores, rows: Rows, priors: Speeds) -> Speeds:
        """Predicted speeds: a blend of the relatives' models, corrected by this task's trials."""
        _, known, predicted = self._described(list(own))
        speeds = _speeds(own, _POWER_IF_TAUGHT if self._priors else _POWER)
        weights = 0.2 + speeds
        toward = np.zeros(predicted.shape[1])
        toward[1:2] = 1
        blend = ridge(predicted, speeds, weights, toward, _PULL)
        guesses: Speeds = priors @ blend
        if len(own) < (_OWN_FROM if self._priors else 2):
            return guesses
        residuals = speeds - predicted @ blend
        trees = Trees(known, residuals, weights, count=30, leaves=8, seed=len(own), least=2)
        return guesses + trees(rows)

    def _described(self, points: list[Point]) -> tuple[list[Point], Rows, Speeds]:
        rows = self._features(points)
        return points, rows, np.column_stack([np.ones(len(rows)), *(x(rows) for x in self._priors)])


class _Features:
    """Sizes count by their logarithm, by how round they are, and by their products in pairs."""

    def __init__(self, space: Space) -> None:
        self._tables: list[Rows] = []
        self._sizes: list[int] = []
        for axis, values in enumerate(space.values):
            if len(values) > 2 and all(_is_size(x) for x in values):
                self._sizes.append(axis)
                columns = [[math.log2(x), _log_of_odd_factor(x)] for x in values]
            elif all(isinstance(x, numbers.Real) for x in values) or len(values) > 16:
                columns = [
                    [float(x) if isinstance(x, numbers.Real) else n] for n, x in enumerate(values)
                ]
            else:
                columns = np.eye(len(values)).tolist()
            self._tables.append(np.array(columns, np.float32))

    def __call__(self, points: Sequence[Point]) -> Rows:
        places = np.array(points, np.int64).reshape(-1, len(self._tables))
        parts = [table[places[:, axis]] for axis, table in enumerate(self._tables)]
        logs = [parts[axis][:, :1] for axis in self._sizes[:_MOST_PAIRED]]
        return np.hstack([*parts, *(a + b for a, b in itertools.combinations(logs, 2))])


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) < math.inf


def _log_of_odd_factor(size: float) -> float:
    return math.log2(size // (size & -size)) if isinstance(size, int) else 0


def _speeds(scores: Scores, power: int) -> Speeds:
    """By rank, from 1 down to 0. Times differ a hundredfold, and would bury the differences
    among the fast."""
    times = np.array([score or math.inf for score in scores.values()])
    return (1 - np.searchsorted(np.sort(times), times) / len(times)) ** power * (times < math.inf)


def _leaders(scores: Scores, count: int) -> list[Point]:
    return sorted((x for x in scores if scores[x]), key=lambda x: scores[x] or 0)[:count]

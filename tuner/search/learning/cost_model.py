"""The cost model: boosted trees that predict a schedule's speed as a share of its workload's best.

It has two levels, so that a round of the search stays cheap however much is known. `Experience` is
trained now and then on many workloads; a `Predictor` corrects it, and the analytic estimate, with
the trials of the one in hand.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from registry.errors import TuningError
from tuner.search.learning.features import DECISIONS, ESTIMATE, WIDTH, Rows

if TYPE_CHECKING:
    import lightgbm

Speeds: TypeAlias = npt.NDArray[np.float64]

MOST_ROWS = 2048
_LEAST_SHARED_ROWS = 48
_LEAST_OWN_ROWS = 12
_PARAMETERS: dict[str, Any] = {
    "objective": "regression",
    # More threads would spin after each call, and slow the kernels that are timed next.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
    "max_bin": 63,
    "min_data_in_bin": 1,
    "feature_fraction": 0.5,
    "learning_rate": 0.15,
    "lambda_l2": 0.5,
}


@dataclass(frozen=True)
class Examples:
    """Trials of one workload. A speed is the best score over the trial's, and 0 for a failure."""

    rows: Rows
    speeds: Speeds

    @staticmethod
    def of(rows: Sequence[Rows], scores: Sequence[float | None]) -> Examples:
        best = min((score for score in scores if score), default=0.0)
        speeds = np.array([best / score if score else 0.0 for score in scores], np.float64)
        return Examples(np.array(rows, np.float32).reshape(-1, WIDTH), speeds)

    def __len__(self) -> int:
        return len(self.speeds)

    @property
    def weights(self) -> Speeds:
        """Telling the fast from the fastest matters more than telling the slow apart."""
        return 0.2 + self.speeds


@contextlib.contextmanager
def _on_all_cores() -> Iterator[None]:
    """Under `OMP_PROC_BIND`, OpenMP ties each thread that loads or enters it to one core."""
    cores = os.sched_getaffinity(0)
    try:
        yield
    finally:
        if os.sched_getaffinity(0) != cores:
            os.sched_setaffinity(0, cores)


class Trees:
    @_on_all_cores()
    def __init__(
        self,
        rows: Rows,
        labels: Speeds,
        weights: Speeds,
        count: int,
        leaves: int,
        seed: int = 0,
        least: int = 3,
    ) -> None:
        """`count` trees of so many `leaves`, each with at `least` so many rows."""
        try:
            import lightgbm
        except OSError as error:
            raise TuningError(
                f"LightGBM does not load ({error}): install the OpenMP runtime, libgomp1 on Debian"
            ) from None

        self._columns = np.flatnonzero(np.ptp(rows, axis=0))
        self._booster: lightgbm.Booster | None = None
        if len(self._columns):
            options = _PARAMETERS | {"num_leaves": leaves, "feature_pre_filter": False}
            options |= {"seed": seed, "min_data_in_leaf": least}
            data = lightgbm.Dataset(rows[:, self._columns], labels, weight=weights, params=options)
            # Otherwise it ends by printing the model and parsing it again.
            self._booster = lightgbm.train(options, data, count, keep_training_booster=True)

    @_on_all_cores()
    def __call__(self, rows: Rows) -> Speeds:
        if self._booster is None or not len(rows):
            return np.zeros(len(rows))
        return np.asarray(self._booster.predict(rows[:, self._columns], num_threads=1))


class Experience:
    """What the latest workloads taught about one target."""

    def __init__(self) -> None:
        self._workloads: OrderedDict[str, Examples] = OrderedDict()
        self._trees: Trees | None = None
        self._unlearned = self._learned = 0

    def __contains__(self, workload_hash: str) -> bool:
        return workload_hash in self._workloads

    def add(self, workload_hash: str, examples: Examples) -> None:
        self._unlearned += max(len(examples) - len(self._workloads.pop(workload_hash, ())), 0)
        self._workloads[workload_hash] = examples
        while len(self._workloads) > 1 and sum(map(len, self._workloads.values())) > MOST_ROWS:
            self._workloads.popitem(last=False)

    def trees(self) -> Trees | None:
        """Trained again only once a fair part of the examples is new."""
        if self._unlearned >= max(_LEAST_SHARED_ROWS, self._learned // 4):
            groups = self._workloads.values()
            # The best of a few trials is far from the best there is, so its labels count less.
            weights = [group.weights * min(len(group) / 32, 1) for group in groups]
            self._trees = Trees(
                np.concatenate([group.rows for group in groups]),
                np.concatenate([group.speeds for group in groups]),
                np.concatenate(weights),
                count=60,
                leaves=24,
            )
            self._unlearned, self._learned = 0, sum(map(len, groups))
        return self._trees


class Predictor:
    """Speeds for one workload. `reference` is the features of any fair schedule of it."""

    def __init__(self, shared: Trees | None, own: Examples, reference: Rows) -> None:
        self._shared, self._own = shared, own
        self._least_estimate = float(own.rows[:, ESTIMATE].min(initial=reference[ESTIMATE]))
        self._blend = np.array([0.0, 1.0, 0.0] if shared is None else [0.0, 0.25, 0.75])
        self._correction: Trees | None = None
        if len(own) >= _LEAST_OWN_ROWS:
            priors = self._priors(own.rows)
            self._blend = ridge(priors, own.speeds, own.weights, toward=self._blend, pull=0.2)
            rest = own.speeds - (priors * self._blend).sum(axis=1)
            self._correction = Trees(own.rows, rest, own.weights, count=32, leaves=10)

    def __call__(self, rows: Rows) -> Speeds:
        speeds: Speeds = (self._priors(rows) * self._blend).sum(axis=1)
        return speeds if self._correction is None else speeds + self._correction(rows)

    def screen(self, decisions: Rows) -> Speeds:
        """A rougher guess from decisions alone, which costs no run of the rules."""
        if len(self._own) < _LEAST_OWN_ROWS:
            return np.zeros(len(decisions))
        return self._screen(decisions)

    @functools.cached_property
    def _screen(self) -> Trees:
        own = self._own
        return Trees(own.rows[:, DECISIONS], own.speeds, own.weights, count=24, leaves=10)

    def _priors(self, rows: Rows) -> Speeds:
        estimated = np.exp2(np.minimum(self._least_estimate - rows[:, ESTIMATE], 1))
        learned = np.zeros(len(rows)) if self._shared is None else self._shared(rows)
        return np.column_stack([np.ones(len(rows)), estimated, learned])


def ridge(columns: Speeds, labels: Speeds, weights: Speeds, toward: Speeds, pull: float) -> Speeds:
    """Least squares, with coefficients pulled `toward` these. The first is a nearly free offset."""
    penalty = np.diag([1e-3, *[pull] * (len(toward) - 1)])
    gram = np.einsum("ni,n,nj->ij", columns, weights, columns) + penalty
    moments = np.einsum("ni,n,n->i", columns, weights, labels) + penalty.diagonal() * toward
    return np.asarray(np.linalg.solve(gram, moments), np.float64)

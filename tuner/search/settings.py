"""The arguments of one call of `tune`, checked. Their meanings are in its docstring."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from registry.dispatch.context import is_strict_here
from registry.errors import ArgumentError
from registry.rules import Rule
from registry.schedule import Task
from registry.store.events import checked_note
from registry.target import Target
from tuner.measure.fleet.fleet import Fleet
from tuner.measure.fleet.remote import FleetMeasurer
from tuner.measure.measurer import Measurer, checked_number
from tuner.measure.workers.timing_client import Inputs
from tuner.search.result import Progress
from tuner.search.tasks import Dims, checked_dims

DEFAULT_TRIALS = 256

Measuring = Measurer | FleetMeasurer


@dataclass
class Settings:
    """At least one of `trials` and `seconds` is set. The search fills in `measurer` and `fleet`."""

    measurer: Callable[[Target], Measuring] = Measurer
    trials: int | None = None
    seconds: float | None = None
    target: Target | str = "cpu"
    dims: Dims | None = None
    seed: int | None = 0
    progress: Callable[[Progress], object] | bool | None = None
    inputs: Inputs | Callable[[Task], Inputs | None] | None = None
    tolerance: float | None = None
    timeout: float | None = None
    rules: Sequence[Rule] | None = None
    ray: str | None = None
    strict: bool = False
    note: str | None = None
    fleet: Fleet | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.strict, bool):
            raise ArgumentError(f"strict must be True or False, not {self.strict!r}")
        if not isinstance(self.seed, numbers.Integral | int | None):
            raise ArgumentError(f"seed must be a whole number, not {self.seed!r}")
        rules = self.rules
        if rules is not None and not (isinstance(rules, Sequence) and all(map(callable, rules))):
            raise ArgumentError(f"rules must be functions, as in (my_rule, *RULES), not {rules!r}")
        self.rules = None if rules is None else tuple(rules)
        self.strict |= is_strict_here()
        self.seconds = checked_number(self.seconds, "seconds")
        self.trials = checked_trials(self.trials) or (None if self.seconds else DEFAULT_TRIALS)
        self.timeout = checked_number(self.timeout, "timeout")
        self.tolerance = checked_number(self.tolerance, "tolerance", zero=True)
        self.seed = secrets.randbits(32) if self.seed is None else int(self.seed)
        self.dims, self.note = checked_dims(self.dims), checked_note(self.note)

    def inputs_for(self, task: Task) -> Inputs | None:
        return self.inputs(task) if callable(self.inputs) else self.inputs


def checked_trials(trials: int | None) -> int | None:
    if trials is None:
        return None
    if isinstance(trials, bool) or not isinstance(trials, numbers.Integral | int) or trials < 1:
        raise ArgumentError(f"trials must be a whole number from 1 up, not {trials!r}")
    return int(trials)

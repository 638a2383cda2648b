"""The values that go into a registry and come out of it."""

from __future__ import annotations

import functools
import json
import math
import numbers
import re
import sys
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from registry.errors import ArgumentError, RegistryError, ScheduleError, TunebookError
from registry.schedule import Schedule, replay
from registry.schedule.primitives import PRIMITIVES
from registry.schedule.rewrites import REWRITES, is_strict
from registry.store.model_plan import ModelPlan, Outline, plan_from_json
from registry.target import Target
from registry.workload import Workload
from registry.workload.custom import CustomWorkload
from registry.workload.model_key import ModelKey

T = TypeVar("T")
Definition = Workload | CustomWorkload | ModelKey
NATIVE = "tunebook"
CUSTOM = "custom"  # Users' own kernels, whose schedules are configurations
MODEL = "model"  # Whole models, whose schedules are plans
OWN = (NATIVE, CUSTOM, MODEL)
DIALECTS = (NATIVE, "auto_scheduler", "meta_schedule", CUSTOM, MODEL)
ORIGINS = ("tuned", "manual", "user", "imported")
STATUSES = ("ok", "wrong", "timeout", "crash", "memory", "error")
# These failures come from the state of the machine, so the schedule is tried again.
TRANSIENT = ("timeout", "memory")
# Other tuners write 1e10 for a failure, so nothing near it is taken for a time.
MAX_SECONDS = 1e9

compact_json = json.JSONEncoder(separators=(",", ":")).encode
parse_workload = functools.lru_cache(maxsize=256)(Workload.from_json)
# A stored target's name is complete, so its meaning never depends on this machine.
parse_target = functools.lru_cache(maxsize=256)(Target.parse)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class DamagedRecordWarning(UserWarning):
    """A stored record does not replay, and was passed over."""


@dataclass(frozen=True)
class Check:
    """The standard that a result was held to. A `tolerance` of None is the tuner's own bound."""

    tolerance: float | None = None
    user_inputs: bool = False

    def __post_init__(self) -> None:
        bound = self.tolerance
        if bound is not None:
            real = isinstance(bound, numbers.Real) and not isinstance(bound, bool)
            if not real or not 0 <= bound <= math.inf:
                raise ArgumentError(f"a tolerance is a number, 0 or more, not {bound!r}")
            # JSON has no infinity, and the largest float lets as much through.
            object.__setattr__(self, "tolerance", float(min(bound, sys.float_info.max)))
        if not isinstance(self.user_inputs, bool):
            raise ArgumentError(f"user_inputs is True or False, not {self.user_inputs!r}")


@dataclass(frozen=True)
class Trial:
    """One measured candidate. A failure has a `status`, an `error` and no time. A time with an
    `error` was disturbed."""

    schedule: Schedule
    seconds: float | None = None
    score: float | None = None
    status: str = "ok"
    error: str | None = None
    check: Check | None = None


@dataclass(frozen=True)
class Run:
    """One call of the tuner, or of `verify`."""

    id: str
    target: str
    compiler: str
    seed: str | None
    created: datetime
    user: str | None = None
    host: str | None = None
    note: str | None = None
    roofline: str | None = field(default=None, repr=False)  # As `Roofline.to_json` writes it
    dialect: str = NATIVE
    turn: int | None = field(default=None, repr=False, compare=False)


class PinChange(NamedTuple):
    """The record whose first version is `record_id` was pinned, or lost its pin, outside the log's
    order. It is `held` if it is known to have been its task's pin, and no rival that gave way."""

    record_id: str
    created: datetime
    pinned: bool
    held: bool = False


class Relative(NamedTuple):
    """A stored workload that has a record to serve on `target`."""

    workload_hash: str
    name: str
    target: Target
    sizes: tuple[int, ...]
    anchor_sizes: tuple[int, ...]


@dataclass(frozen=True)
class StoredWorkload:
    """A row of `workloads`. Only tunebook's own have a family, sizes and flops."""

    dialect: str
    hash: str
    name: str
    definition: str = field(repr=False)
    family_hash: str | None = None
    anchor_hash: str | None = None
    sizes: str | None = None
    anchor_sizes: str | None = None
    flops: float | None = None
    spec: str | None = None

    @staticmethod
    def of(workload: Definition) -> StoredWorkload:
        identity = workload.hash, storable(workload.name), workload.to_json()
        if isinstance(workload, ModelKey):
            return StoredWorkload(MODEL, *identity, workload.family_hash)
        hashes = workload.family_hash, workload.anchor_hash
        if isinstance(workload, CustomWorkload):
            return StoredWorkload(CUSTOM, *identity, *hashes)
        spec = workload.spec and storable(workload.spec)
        if workload.dims:
            return StoredWorkload(NATIVE, *identity, *hashes, spec=spec)
        sizes = compact_json(workload.sizes), compact_json(workload.anchor_sizes)
        return StoredWorkload(NATIVE, *identity, *hashes, *sizes, float(workload.flops), spec)

    @staticmethod
    def from_json(dialect: str, definition: str) -> StoredWorkload:
        """For one of the `OWN` dialects. The hashes and sizes are computed afresh."""
        kind = CustomWorkload if dialect == CUSTOM else ModelKey if dialect == MODEL else Workload
        return StoredWorkload.of(kind.from_json(definition))


@dataclass(frozen=True)
class Record:
    """A schedule and what was seen of it. It stays usable after its registry is closed.

    Retiming or demoting appends a record whose `original` is the id of the first. Of those that
    share an original, one is live and the others are `retired`.
    """

    id: str
    dialect: str
    workload_hash: str
    workload_name: str
    target_name: str
    origin: str
    status: str
    seconds: float | None
    score: float | None
    created: datetime
    trace_json: str = field(repr=False)
    decisions_json: str = field(default="{}", repr=False)
    error: str | None = None
    run: str | None = None
    compiler: str | None = None
    original: str | None = None
    retired: bool = field(default=False, compare=False)
    pinned: bool = field(default=False, compare=False)
    definition: str | None = field(default=None, repr=False, compare=False)
    check: Check | None = None  # None: it is not known how, or whether, it was checked.
    withdrawn: bool = field(default=False, compare=False)  # Reverted or deleted, and so retired
    turn: int | None = field(default=None, repr=False, compare=False)  # See `events`.
    # The run or commit that stored the first version, and the demotions that this one had seen
    source: str | None = field(default=None, repr=False, compare=False)
    seen: str | None = field(default=None, repr=False, compare=False)

    @property
    def first(self) -> str:
        """The id of the first version, by which the log knows all of them."""
        return self.original or self.id

    @property
    def workload(self) -> Workload:
        """The stored definition, whose names may differ from those of an equal workload."""
        self._require_native()
        try:
            workload = parse_workload(self.definition or "")
        except TunebookError as error:
            raise ScheduleError(f"the workload of record {self.id} is damaged: {error}") from None
        if workload.hash != self.workload_hash:
            raise ScheduleError(f"the workload of record {self.id} does not match its hash")
        return workload

    @property
    def target(self) -> Target:
        if self.dialect != MODEL:
            self._require_native()
        return parse_target(self.target_name)

    @property
    def model(self) -> ModelKey:
        """The model that a plan is of, under the name that it is listed by."""
        self._require_plan()
        try:
            key = replace(ModelKey.from_json(self.definition or ""), name=self.workload_name)
        except TunebookError as error:
            raise ScheduleError(f"the model of record {self.id} is damaged: {error}") from None
        if key.hash != self.workload_hash:
            raise ScheduleError(f"the model of record {self.id} does not match its hash")
        return key

    @functools.cached_property
    def plan(self) -> ModelPlan:
        """A model's plan, without its calibration. Raises `ScheduleError` if it is damaged."""
        self._require_plan()
        return plan_from_json(self.trace_json, self.decisions_json)

    @functools.cached_property
    def outline(self) -> Outline:
        self._require_plan()
        return Outline.from_json(self.trace_json)

    @property
    def trace(self) -> list[Any]:
        self._require_native()
        return self._decode("trace", self.trace_json, list)

    @property
    def config(self) -> dict[str, Any]:
        """The configuration, of a record of a user's own kernel."""
        if self.dialect != CUSTOM:
            has = "a plan" if self.dialect == MODEL else "a schedule"
            raise RegistryError(f"record {self.id} has {has}, and no configuration")
        return self._decode("configuration", self.trace_json, dict)

    @property
    def decisions(self) -> dict[str, Any]:
        self._require_native()
        return self._decode("decisions", self.decisions_json, dict)

    @functools.cached_property
    def schedule(self) -> Schedule:
        """The replayed trace. Raises `ScheduleError` if the record is damaged."""
        return replay(self.workload, self.target, self.trace, self.decisions)

    @property
    def is_strict(self) -> bool:
        """As a schedule's. A damaged trace counts as strict, and is found out when it replays."""
        return is_strict(self._steps)

    @property
    def is_from_a_newer_tunebook(self) -> bool:
        """Whether it names a step or a rewrite that this one does not have."""
        names = (step.get("name" if step.get("op") == "rewrite" else "op") for step in self._steps)
        return any(isinstance(name, str) and name not in (*PRIMITIVES, *REWRITES) for name in names)

    @property
    def _steps(self) -> list[dict[str, Any]]:
        try:
            return [step for step in self.trace if isinstance(step, dict)]
        except (ScheduleError, RegistryError):
            return []

    def require_sound(self) -> None:
        """Raise if it is damaged, or is another tuner's."""
        if self.dialect == MODEL:
            _ = self.plan, self.model
        else:
            _ = self.config if self.dialect == CUSTOM else self.schedule

    def damage(self) -> str | None:
        """Why this record does not replay, or None if it does."""
        if self.dialect not in OWN:
            return None
        try:
            self.require_sound()
        except TunebookError as error:
            return str(error)
        return None

    def _decode(self, what: str, text: str, kind: type[T]) -> T:
        try:
            value = json.loads(text)
        except (ValueError, TypeError, RecursionError):
            value = None
        if not isinstance(value, kind):
            raise ScheduleError(f"the {what} of record {self.id} is not a JSON {kind.__name__}")
        return value

    def _require_plan(self) -> None:
        if self.dialect != MODEL:
            raise RegistryError(f"record {self.id} is not of a model, and has no plan")

    def _require_native(self) -> None:
        if self.dialect == MODEL:
            raise RegistryError(f"record {self.id} is of a model: it has a `plan`, and no schedule")
        if self.dialect == CUSTOM:
            raise RegistryError(
                f"record {self.id} is of a user's own kernel: it has a `config`, and no schedule"
            )
        if self.dialect != NATIVE:
            raise RegistryError(
                f"record {self.id} is TVM's ({self.dialect}), and tunebook cannot compile it: "
                f"use `tunebook export --format {self.dialect}` to hand it to TVM"
            )


def machine_of(target: Target | str) -> str:
    """A target's identity without its thread count."""
    return str(target).partition(" -threads=")[0]


def is_time(value: Any) -> bool:
    """Whether `value` can be a measurement. NaN fails both comparisons."""
    real = isinstance(value, float | numbers.Real) and not isinstance(value, bool)
    return real and bool(0 < value < MAX_SECONDS)


def checked_time(value: Any, what: str = "seconds") -> float:
    if not is_time(value):
        raise ArgumentError(
            f"{what} must be a measured time, above 0 and below {MAX_SECONDS:g}, not {value!r}. "
            "To prefer a schedule without timing it, use commit_manual"
        )
    return float(value)


def storable(text: str) -> str:
    """Replace the characters that SQL text cannot hold."""
    return _UNSTORABLE.sub("\ufffd", text)

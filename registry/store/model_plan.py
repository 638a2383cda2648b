"""A model's plan and its calibration, as values, and the forms in which they are stored."""

from __future__ import annotations

import hashlib
import json
import math
import numbers
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError, ScheduleError

PRECISIONS = ("float32", "int16", "bfloat16", "int8", "int4")
MOST_CALIBRATION_BYTES = 500_000_000  # Half of what SQLite and PostgreSQL take in one value
_DIGEST = re.compile(r"[0-9a-f]{32}")
_FLOAT = np.dtype("<f4")
_ALIGNMENT = 64
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class LayerShare(NamedTuple):
    """One layer's part of a model's time. `workload` is a hash, or empty."""

    name: str
    seconds: float
    precision: str
    workload: str


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What a search saw of a model on its samples. All its plans share one.

    `statistics` has named float32 arrays for each layer. `errors` has, for each arithmetic, the
    model's error when one layer alone uses it. The arrays must not change once they are here.
    """

    statistics: Mapping[str, Mapping[str, np.ndarray[Any, Any]]]
    errors: Mapping[str, Mapping[str, float]]

    def __post_init__(self) -> None:
        statistics = {
            layer: {name: _statistic(x, name, layer) for name, x in _named(own, "statistics")}
            for layer, own in _named(self.statistics, "statistics")
        }
        errors = {
            arithmetic: {
                layer: _amount(x, f"the error of {layer!r} in {arithmetic}", finite=False)
                for layer, x in _named(own, "errors")
            }
            for arithmetic, own in _named(self.errors, "errors")
        }
        vars(self).update(statistics=statistics, errors=errors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Calibration of {len(self.statistics):,} layers>"

    @cached_property
    def digest(self) -> str:
        return digest_of(self.to_bytes())

    def to_bytes(self) -> bytes:
        """A line of JSON with the errors and the shapes, and then the arrays in its order."""
        shapes = {
            layer: {name: array.shape for name, array in own.items()}
            for layer, own in self.statistics.items()
        }
        head = json.dumps({"errors": self.errors, "shapes": shapes}, sort_keys=True).encode()
        head += b" " * (-(len(head) + 1) % _ALIGNMENT) + b"\n"
        layers = (self.statistics[layer] for layer in sorted(shapes))
        return b"".join([head, *(own[name].tobytes() for own in layers for name in sorted(own))])

    @staticmethod
    def from_bytes(data: bytes, digest: str) -> Calibration:
        """Its arrays are read-only views of `data`. Raises `ScheduleError` if that is damaged."""
        if not isinstance(data, bytes) or digest_of(data) != digest:
            raise ScheduleError(f"calibration {digest} does not match its digest")
        try:
            start = data.index(b"\n") + 1
            head = json.loads(data[:start])
            rest = np.frombuffer(data, _FLOAT, offset=start)
            statistics: dict[str, dict[str, Any]] = {layer: {} for layer in head["shapes"]}
            for layer, own in head["shapes"].items():
                for name, shape in own.items():
                    size = math.prod(map(_size, shape))
                    statistics[layer][name], rest = rest[:size].reshape(shape), rest[size:]
            calibration = Calibration(statistics, head["errors"])
        except _UNREADABLE as error:
            raise ScheduleError(f"calibration {digest} cannot be read: {error}") from None
        vars(calibration)["digest"] = digest
        return calibration


@dataclass(frozen=True)
class ModelPlan:
    """A model's schedule. Without `precisions`, the model keeps its own.

    `choices` are the other decisions, which the registry does not interpret. `error` was measured
    on held-out samples, and is None only for a manual plan that had none. `before` is the model's
    time before the search, and like `layers` was taken at `sizes`.
    """

    precisions: Mapping[str, str]
    choices: Mapping[str, str | int | bool] = field(default_factory=dict)
    error: float | None = 0.0
    calibration: Calibration | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    before: float | None = None
    layers: tuple[LayerShare, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.calibration, Calibration | None):
            raise ArgumentError("a plan's calibration must be a Calibration or None")
        # Copies in plain types, which JSON can hold and no caller can change.
        vars(self).update(
            precisions={k: _precision(x, k) for k, x in _named(self.precisions, "precisions")},
            choices={k: _choice(x, k) for k, x in _named(self.choices, "choices")},
            error=None if self.error is None else _amount(self.error, "a plan's error"),
            sizes={k: _size(x) for k, x in _named(self.sizes, "sizes")},
            before=None if self.before is None else _amount(self.before, "the time before a plan"),
            layers=tuple(map(_share, self.layers)),
        )

    @property
    def is_lossy(self) -> bool:
        return any(precision != "float32" for precision in self.precisions.values())

    def summary(self) -> str:
        """How many layers have each precision, as in "12 int16, 60 int8"."""
        counts = Counter(self.precisions.values())
        return ", ".join(f"{counts[x]} {x}" for x in PRECISIONS if counts[x]) or "the model's own"

    def to_json(self) -> tuple[str, str]:
        """What the plan is, with the digest of its calibration; and what was timed of it."""
        decided = {"precisions": self.precisions, "choices": self.choices, "error": self.error}
        cited = {"calibration": self.calibration and self.calibration.digest}
        timed = {"sizes": self.sizes, "before": self.before, "layers": self.layers}
        encode = json.JSONEncoder(separators=(",", ":")).encode
        return encode(decided | cited), encode(timed)


class Outline(NamedTuple):
    """What choosing among stored plans needs of each, which is quicker to read than a plan."""

    error: float | None
    is_lossy: bool
    calibration: str | None  # Its digest

    @staticmethod
    def from_json(decided: str) -> Outline:
        """Raises `ScheduleError` if the text is damaged."""
        try:
            value = json.loads(decided)
            error, cited = value["error"], value["calibration"]
            if cited is not None and not _DIGEST.fullmatch(cited):
                raise ValueError("its calibration is no digest")
            is_lossy = any(x != "float32" for x in value["precisions"].values())
            return Outline(None if error is None else _amount(error, "its error"), is_lossy, cited)
        except _UNREADABLE as fault:
            raise _damaged(fault) from None


def plan_from_json(decided: str, timed: str) -> ModelPlan:
    """Without its calibration. Raises `ScheduleError` if either text is damaged."""
    error = Outline.from_json(decided).error
    try:
        own, seen = json.loads(decided), json.loads(timed)
        facts = seen["sizes"], seen["before"], seen["layers"]
        return ModelPlan(own["precisions"], own["choices"], error, None, *facts)
    except _UNREADABLE as fault:
        raise _damaged(fault) from None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _damaged(fault: Exception) -> ScheduleError:
    cause = f"it lacks {fault}" if isinstance(fault, KeyError) else str(fault)
    return ScheduleError(f"its plan cannot be read: {cause[:200]}")


def _named(given: object, what: str) -> list[tuple[str, Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"a plan's {what} must be a mapping whose keys are text")
    return list(given.items())


def _amount(given: Any, what: str, finite: bool = True) -> float:
    is_real = isinstance(given, float | numbers.Real) and not isinstance(given, bool)
    if not is_real or not given >= 0 or (finite and given == math.inf):
        raise ArgumentError(f"{what} must be a number, 0 or more, not {given!r}")
    return float(given)


def _size(given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, int | numbers.Integral) or given < 0:
        raise ArgumentError(f"a size must be a whole number, 0 or more, not {given!r}")
    return int(given)


def _precision(given: Any, layer: str) -> str:
    if not isinstance(given, str) or given not in PRECISIONS:
        choices = ", ".join(PRECISIONS)
        raise ArgumentError(f"the precision of {layer!r} must be one of {choices}, not {given!r}")
    return given


def _choice(given: Any, name: str) -> str | int | bool:
    if not isinstance(given, str | numbers.Integral):
        raise ArgumentError(f"the choice {name!r} must be text, a whole number or a bool")
    return given if isinstance(given, str | int) else int(given)


def _share(given: Any) -> LayerShare:
    if not isinstance(given, tuple | list) or len(given) != len(LayerShare._fields):
        raise ArgumentError("each of a plan's layers must be a LayerShare")
    name, seconds, precision, workload = given
    if not all(isinstance(text, str) for text in (name, precision, workload)):
        raise ArgumentError("a layer's name, precision and workload must be text")
    return LayerShare(name, _amount(seconds, "a layer's time"), precision, workload)


def _statistic(given: Any, name: str, layer: str) -> np.ndarray[Any, Any]:
    if not isinstance(given, np.ndarray) or given.dtype != _FLOAT or given.ndim not in (1, 2):
        raise ArgumentError(f"{name!r} of {layer!r} must be a float32 array with 1 or 2 axes")
    if not np.isfinite(given).all():
        raise ArgumentError(f"{name!r} of {layer!r} has a NaN or an infinity")
    return given

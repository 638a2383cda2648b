"""A workload as CUDA C, with what a caller must know to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tuner.cpu.program import Argument

ALIGNMENT = 16  # Of every pointer that a kernel is given.


@dataclass(frozen=True)
class Launch:
    """The kernel's parameters are the routine's pointers at `slots`.

    `shared_bytes` is its dynamic shared memory.
    """

    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    slots: tuple[int, ...]


@dataclass(frozen=True)
class Routine:
    """Launches that run in order. Its pointers are `inputs`, `outputs`, `bound`, then `scratch`.

    If it `checks_indices`, the last scratch array is an int32 that is set when an index read from
    data is out of range.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    bound: tuple[Argument, ...]
    scratch: tuple[Argument, ...]
    launches: tuple[Launch, ...]
    checks_indices: bool

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Routine:
        inputs, outputs, bound, scratch = (
            tuple(Argument(a["name"], tuple(a["shape"]), a["dtype"]) for a in fields[group])
            for group in ("inputs", "outputs", "bound", "scratch")
        )
        launches = tuple(
            Launch(
                x["symbol"],
                tuple(x["grid"]),
                tuple(x["block"]),
                x["shared_bytes"],
                tuple(x["slots"]),
            )
            for x in fields["launches"]
        )
        return Routine(inputs, outputs, bound, scratch, launches, fields["checks_indices"])


@dataclass(frozen=True)
class Program:
    """`prepare` runs once, on constants. Each bound argument of `run` is, by name, one of its
    outputs or a constant as it was given."""

    source: str
    run: Routine
    prepare: Routine | None

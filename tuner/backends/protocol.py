"""What compiling and measuring need of a back end, beside what running needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from registry.errors import ArgumentError
from registry.target import Target
from tuner.runtime.device import Device, Stopwatch
from tuner.runtime.program import Program

if TYPE_CHECKING:
    from pathlib import Path

    from registry.analysis.roofline import Roofline
    from registry.schedule import Schedule
    from tuner.lower.ir import Within
    from tuner.serving.executor import Executor


class Misbehaved(Exception):
    """A kernel did on valid data what no kernel may do."""


class Backend(Device, Protocol):
    # Stored times and failures are trusted only under the same version: raise it whenever the
    # generated code changes enough to change them.
    compiler: str
    comment: str = "//"  # What starts one in its source.
    ready_sizes: int = 8  # How many sizes of a dynamic kernel are worth keeping ready.

    def render(self, schedule: Schedule, constants: Iterable[str], within: Within) -> Program:
        """Works on any machine. `constants` names the inputs that are bound ahead of time."""

    def toolchain(self, target: Target) -> object:
        """All but its name that `render` and `build` take from a target, as JSON data.

        Raises a TargetError unless this machine can make its kernels.
        """

    def build(self, program: Program, target: Target) -> Sequence[bytes]: ...

    def assembly(self, program: Program, target: Target) -> str: ...

    def require_measurable(self, target: Target) -> None:
        """Raise a TargetError unless this machine can compile and time the target's kernels."""
        self.toolchain(target)

    def needs(self, target: Target) -> list[str]:
        """The features of this machine that the code built here may use."""
        return []

    def lacks(self, target: Target, needs: Sequence[str]) -> list[str]:
        """What this machine is missing, to run code that another built with these `needs`."""
        return []

    def export(self, folder: Path, builds: Sequence[Sequence[Executor]]) -> None:
        """Write a library for C. Each build is for one target, and has its later phase first."""
        raise ArgumentError(f"a library for C is for CPUs, not for '{builds[0][0].target}'")

    def roofline(self, target: Target) -> Roofline | None:
        """This machine's peaks, measured just now."""
        return None

    def with_cold_cache(
        self, stopwatch: Stopwatch, target: Target, footprint: int
    ) -> Callable[[int], float]:
        """`stopwatch.run`, but with the constants as cold as if `footprint` bytes were read
        between two calls."""
        return stopwatch.run

    def become_worker(self) -> None:
        """This process will do nothing but build or time one candidate after another."""
        return

"""What is saved of a compiled model."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tuner.runtime.program import Argument
from tuner.serving.executor import Executor
from tuner.serving.phases import Signature

if TYPE_CHECKING:
    from tuner.build.origin import Origin

Arguments: TypeAlias = tuple[tuple[Argument, ...], tuple[Argument, ...]]  # Inputs and outputs


class Contents(NamedTuple):
    """A decoder that has a program for its first call lists that second, and has a `signature`."""

    phases: tuple[tuple[Executor, Origin], ...]
    arguments: Arguments
    signature: Signature | None = None

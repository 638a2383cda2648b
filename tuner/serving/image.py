"""The second part of a saved model: all that running it takes, but for the weights' bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.runtime import encoding
from tuner.runtime.program import Program
from tuner.runtime.selector import Selector
from tuner.serving.blueprint import (
    Blueprint,
    Buffers,
    Call,
    Growth,
    Overwrite,
    Padding,
    Requirement,
)
from tuner.serving.controls import CONTROLS
from tuner.serving.phases import Signature

# Raise it when these classes change, or what machine code expects of its caller and of the pool,
# or when older code gives results that are now wrong.
# Files with another number are rebuilt from their first part.
VERSION = 5


@dataclass(frozen=True)
class Image:
    """`programs` has each program with the blocks of its machine code, and `variants` the positions
    among them of each kernel's. `held` has the block of each array that kernels are bound to."""

    blueprint: Blueprint
    programs: tuple[tuple[Program, tuple[str, ...]], ...]
    variants: tuple[tuple[int, ...], ...]
    held: Mapping[str, str]


_OWN = (
    Image,
    Blueprint,
    Buffers,
    Call,
    Growth,
    Overwrite,
    Padding,
    Requirement,
    Selector,
    Signature,
)
CLASSES = encoding.CLASSES | {each.__name__: each for each in (*_OWN, *CONTROLS)}

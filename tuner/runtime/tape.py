"""Arithmetic on sizes that is recorded once, and then runs natively at each call.

Code that works on `Number`s is written once: on integers it gives the answer, and on registers it
adds instructions to their tape.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any, TypeAlias

import numpy as np

from tuner.runtime import jit
from tuner.runtime.memory import Array

Number: TypeAlias = "int | Register"

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "log": lambda a, scale: int(math.log(a) * scale),
}
_EFFECTS = ("at_least", "load", "reserve", "poll", "count")
_CODES = {name: code for code, name in enumerate((*_OPERATIONS, *_EFFECTS), 1)}
_LARGEST = 1 << 62  # Constants are cut to this, which no allocation reaches.


def apply(operation: str, a: Number, b: Number) -> Any:
    if isinstance(a, Register):
        is_same = (operation, b) in (("add", 0), ("mul", 1))
        return a if is_same else a.tape.result(operation, a, b)
    return (
        b.tape.result(operation, a, b) if isinstance(b, Register) else _OPERATIONS[operation](a, b)
    )


minimum, maximum, less, log = (functools.partial(apply, x) for x in ("min", "max", "less", "log"))


def pick(position: Number, values: Sequence[Number]) -> Number:
    value = values[0]
    for n, (before, after) in enumerate(itertools.pairwise(values)):
        value = value if after is before else value + less(n, position) * (after - before)
    return value


class Register:
    def __init__(self, tape: Tape, number: int) -> None:
        self.tape, self.number = tape, number

    __add__ = __radd__ = lambda self, other: apply("add", self, other)
    __mul__ = __rmul__ = lambda self, other: apply("mul", self, other)

    def __sub__(self, other: Number) -> Any:
        return self + other * -1

    def __rsub__(self, other: Number) -> Any:
        return self * -1 + other


class Tape:
    """`frame` has what each register holds at the start."""

    def __init__(self) -> None:
        self.frame: list[int] = []
        self._instructions: list[tuple[int, int, int, int]] = []
        self._known: dict[object, Register] = {}

    def register(self, value: int = 0) -> Register:
        self.frame.append(min(value, _LARGEST))
        return Register(self, len(self.frame) - 1)

    def at(self, number: int) -> Register:
        return Register(self, number)

    def number(self, x: Number) -> int:
        """That of the register which holds it."""
        if isinstance(x, int) and x not in self._known:
            self._known[x] = self.register(x)
        return (self._known[x] if isinstance(x, int) else x).number

    def result(self, operation: str, a: Number, b: Number) -> Register:
        if (key := (_CODES[operation], self.number(a), self.number(b))) not in self._known:
            self._known[key] = self.effect(operation, a, b)
        return self._known[key]

    def effect(self, operation: str, a: Number, b: Number) -> Register:
        """As `result`, but it is worked out here even if it has been before."""
        result = self.register()
        self._instructions.append(
            (_CODES[operation], result.number, self.number(a), self.number(b))
        )
        return result

    @property
    def is_recording(self) -> bool:
        """Whether there are instructions since the last cut."""
        return bool(self._instructions)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Around instructions that may be skipped, or whose operands change afterwards. No later
        ones use their results."""
        known = dict(self._known)
        yield
        self._known = known

    def require(self, small: Number, large: Number) -> None:
        """The tape fails unless the first is at most the second."""
        if small is not large:
            self.result("at_least", large, small)

    def copy(self, x: Number, into: int) -> None:
        self._instructions.append((_CODES["add"], into, self.number(x), self.number(0)))

    def cut(self, lasting: bool = True) -> Array:
        """The instructions since the last cut, for `run`. Later ones may use their results only if
        they are `lasting`."""
        if not lasting:
            made = {into for _, into, _, _ in self._instructions}
            self._known = {key: x for key, x in self._known.items() if x.number not in made}
        code, self._instructions = [*self._instructions, (0, 0, 0, 0)], []
        return np.array(code, np.int32)


def run(code: Array, frame: Array) -> bool:
    """False if a requirement fails, a number overflows or a divisor is 0."""
    return bool(_native()(code.ctypes.data, frame.ctypes.data))


@functools.cache
def address() -> int:
    """That of `run` in tape.ll."""
    return jit.load_forever(source()).address("run")


def source() -> str:
    return Template(Path(__file__).with_suffix(".ll").read_text()).substitute(_CODES)


@functools.cache
def _native() -> Callable[[int, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(address())

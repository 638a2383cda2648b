"""Writes the text of one LLVM function: values, blocks, and scopes that code can be hoisted to."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from registry.target import Target
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_half
from registry.workload.scalar.index import Var

_SCALARS = {"float32": "float", "float64": "double", "bool": "i1"}


def type_of(dtype: str, lanes: int = 1) -> str:
    """A 16-bit float is held as its bits."""
    scalar = _SCALARS.get(dtype) or f"i{8 * ITEM_BYTES[dtype]}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_of(dtype: str, lanes: int = 1) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    scalar = f"f{8 * ITEM_BYTES[dtype]}" if dtype in ("float32", "float64") else type_of(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(value: int | float, dtype: str, lanes: int = 1) -> str:
    if is_half(dtype):
        scalar = str(np.array(value, dtype).view(np.int16))
    elif is_float(dtype):
        exact = struct.unpack("f", struct.pack("f", value))[0] if dtype == "float32" else value
        scalar = "0x" + struct.pack(">d", exact).hex().upper()
    else:
        scalar = str(int(value))
    return scalar if lanes == 1 else f"splat ({type_of(dtype)} {scalar})"


def vector_literal(scalar_type: str, values: Iterable[object]) -> str:
    return f"<{', '.join(f'{scalar_type} {value}' for value in values)}>"


@dataclass
class Scope:
    """A loop's body or a branch. Its code joins its parent's only when it is closed, so what is
    added to the parent meanwhile lands in front of it."""

    block: str
    vars: dict[Var, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)


class FunctionText:
    def __init__(self, target: Target, declarations: dict[str, None]) -> None:
        self.target = target
        self.declarations = declarations
        self.scopes = [Scope("entry")]
        self._numbers = itertools.count()
        self._at = -1

    @property
    def scope(self) -> Scope:
        return self.scopes[self._at]

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.scope.lines.append(f"  {text}")

    def label(self, block: str) -> None:
        self.scope.lines.append(f"{block}:")
        self.scope.block = block

    def value(self, text: str) -> str:
        name = self.name()
        self.scope.lines.append(f"  {name} = {text}")
        return name

    def declare(self, line: str) -> None:
        self.declarations[line] = None

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        """Call an intrinsic with (type, value) arguments."""
        types = ", ".join(kind.partition(" align")[0] for kind, _ in args)
        self.declare(f"declare {result} @{function}({types})")
        text = f"call {result} @{function}({', '.join(f'{kind} {value}' for kind, value in args)})"
        if result != "void":
            return self.value(text)
        self.line(text)
        return ""

    def depth(self, variables: Iterable[Var]) -> int:
        """The outermost scope in which all these variables are known."""
        wanted = set(variables)
        found = (n for n, scope in enumerate(self.scopes) if not wanted.isdisjoint(scope.vars))
        return max(found, default=0)

    def hoisted(self, key: Hashable, depth: int, emit: Callable[[], str]) -> str:
        """A value without side effects, computed once, in the scope at `depth`."""
        known = self.scopes[depth].known
        if key not in known:
            before, self._at = self._at, depth
            known[key] = emit()
            self._at = before
        return known[key]

    def splat(self, value: str, dtype: str, lanes: int) -> str:
        if lanes == 1:
            return value
        scalar, vector = type_of(dtype), type_of(dtype, lanes)
        if not value.startswith("%"):
            return f"splat ({scalar} {value})"
        first = self.value(f"insertelement {vector} poison, {scalar} {value}, i32 0")
        return self.value(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def shuffle(self, vector: str, left: str, right: str, picks: list[int]) -> str:
        mask = f"<{len(picks)} x i32> {vector_literal('i32', picks)}"
        return self.value(f"shufflevector {vector} {left}, {vector} {right}, {mask}")

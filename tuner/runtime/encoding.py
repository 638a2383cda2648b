"""A program's description as JSON data, for the disk cache or another process."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from registry.workload.scalar.index import Atom, Index, Var, dim
from tuner.runtime.program import Argument


def encoded(value: Any) -> Any:
    """A scalar as it is, and anything else as a list that starts with its kind."""
    match value:
        case Index():
            return ["Index", encoded(value.terms), value.const]
        case Var(kind="dim"):
            return ["dim", value.name]
        case Var():
            raise TypeError(f"a program cannot hold {value!r}")
        case Mapping():
            return ["dict", *map(encoded, value.items())]
        case tuple():
            return ["tuple", *map(encoded, value)]
        case str() | int() | None:
            return value
    fields = (getattr(value, each.name) for each in dataclasses.fields(value) if each.init)
    return [type(value).__name__, *map(encoded, fields)]


def decoded(value: Any, *classes: type) -> Any:
    """Besides arguments and indices, it makes only objects of these classes."""
    if not isinstance(value, list):
        return value
    kind, *parts = (decoded(part, *classes) for part in value)
    match kind:
        case "dim":
            return dim(*parts)
        case "dict":
            return dict(parts)
        case "tuple":
            return tuple(parts)
    return {each.__name__: each for each in (Index, Atom, Argument, *classes)}[kind](*parts)

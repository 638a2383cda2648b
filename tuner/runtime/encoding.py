"""Code as bytes, for the disk cache or another process."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any

from registry.workload.scalar.index import Atom, Index, Var, dim
from tuner.runtime.program import Argument, Code, Function, Launch, Program

CLASSES: dict[str, type] = {
    each.__name__: each for each in (Index, Atom, Argument, Launch, Function, Program)
}


def code_to_bytes(code: Code) -> bytes:
    header = json.dumps([encoded(code.program), list(map(len, code.objects))])
    return b"".join([header.encode(), b"\n", *code.objects])


def code_from_bytes(data: bytes) -> Code:
    header, _, body = data.partition(b"\n")
    program, sizes = json.loads(header)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return Code(decoded(program), tuple(body[start:end] for start, end in spans))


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
        case tuple() | list():
            return ["tuple", *map(encoded, value)]
        case str() | int() | float() | None:
            return value
    fields = (getattr(value, each.name) for each in dataclasses.fields(value) if each.init)
    return [type(value).__name__, *map(encoded, fields)]


def decoded(value: Any, classes: Mapping[str, type] = CLASSES) -> Any:
    """What was `encoded`, with tuples for lists. It makes objects of no other classes."""
    if not isinstance(value, list):
        return value
    kind, *parts = [decoded(x, classes) if isinstance(x, list) else x for x in value]
    match kind:
        case "dim":
            return dim(*parts)
        case "dict":
            return dict(parts)
        case "tuple":
            return tuple(parts)
    return classes[kind](*parts)

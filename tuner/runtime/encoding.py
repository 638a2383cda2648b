"""Code and other plain objects as data, for the disk cache, another process or a saved model."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from registry.workload.scalar.index import Atom, Index, Var, dim
from tuner.runtime.program import Argument, Code, Function, Launch, Program

CLASSES: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (Argument, Launch, Function, Program)
}
# A size, or a container, is a list that starts with its kind.
_KINDS: dict[str, Callable[..., Any]] = {
    "Index": Index,
    "Atom": Atom,
    "dim": dim,
    "dict": lambda *pairs: dict(pairs),
    "set": lambda *items: frozenset(items),
    "tuple": lambda *items: items,
}


def code_to_bytes(code: Code) -> bytes:
    header = json.dumps([encoded(code.program), list(map(len, code.objects))])
    return b"".join([header.encode(), b"\n", *code.objects])


def code_from_bytes(data: bytes) -> Code:
    header, _, body = data.partition(b"\n")
    program, sizes = json.loads(header)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return Code(decoded(program), tuple(body[start:end] for start, end in spans))


def encoded(value: Any, leaf: Callable[[Any], Mapping[str, Any] | None] = lambda _: None) -> Any:
    """As JSON data. An object has its class, and its fields by name, unless `leaf` gives those."""

    def of(x: Any) -> Any:
        if x is None or isinstance(x, str | int | float):
            return x
        if not (fields := leaf(x)):
            match x:
                case Index():
                    return ["Index", of(x.terms), x.const]
                case Atom():
                    return ["Atom", x.op, of(x.args)]
                case Var(kind="dim"):
                    return ["dim", x.name]
                case Var():
                    raise TypeError(f"a program cannot hold {x!r}")
                case Mapping():
                    return ["dict", *map(of, x.items())]
                case frozenset():
                    return ["set", *sorted(x)]
                case tuple() | list() if not hasattr(x, "_fields"):
                    return ["tuple", *map(of, x)]
            fields = {"class": type(x).__name__, **{name: getattr(x, name) for name in _saved(x)}}
        return {name: of(each) for name, each in fields.items()}

    return of(value)


def _saved(x: Any) -> Sequence[str]:
    if isinstance(x, tuple):
        return x._fields  # type: ignore[attr-defined, no-any-return]
    return [each.name for each in dataclasses.fields(x) if each.metadata.get("saved", each.init)]


def decoded(value: Any, classes: Mapping[str, Callable[..., Any]] = CLASSES) -> Any:
    """What was `encoded`, with tuples for lists. It makes objects of no other classes."""
    if isinstance(value, dict):
        fields = {name: decoded(x, classes) for name, x in value.items()}
        return classes[fields.pop("class")](**fields)
    if isinstance(value, list):
        return _KINDS[value[0]](*[decoded(x, classes) for x in value[1:]])
    return value

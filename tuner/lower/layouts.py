"""Tells whether two programs prepare the same bytes from their constants."""

from __future__ import annotations

import hashlib

from registry.workload.scalar.expr import Const, Load, Op
from registry.workload.scalar.index import Atom, Index, Var
from tuner.lower.ir import Buffer, Function, Hint, leaves


def layouts(prepare: Function) -> dict[Buffer, str]:
    """A digest for each output: of the nest that writes it, and of all that this nest reads."""
    digests = {buffer: _digest(buffer.name) for buffer in prepare.inputs}
    for nest in prepare.nests:
        written = dict.fromkeys(s.target.source for s in leaves(nest) if not isinstance(s, Hint))
        text = _Describer(digests).describe(nest)
        digests |= {buffer: _digest(f"{n}:{text}") for n, buffer in enumerate(written)}
    return {buffer: digests[buffer] for buffer in prepare.outputs}


class _Describer:
    """Variables and new buffers go by their order of appearance, never by name."""

    def __init__(self, digests: dict[Buffer, str]) -> None:
        self.known: dict[object, str] = {}
        self.known.update(digests.items())
        self.count = 0

    def describe(self, item: object) -> str:
        if isinstance(item, tuple | list):
            return f"{type(item).__name__}({','.join(map(self.describe, item))})"
        if item not in self.known or not isinstance(item, Buffer | Var | Load | Op):
            self.known[item] = self._new(item)
        return self.known[item]

    def _new(self, item: object) -> str:
        match item:
            case Var() | Buffer():
                self.count += 1
                return f"#{self.count}:{item.extent if isinstance(item, Var) else item.size}"
            case Index():
                return self.describe((item.const, *sorted(item.terms.items(), key=lambda t: t[1])))
            case Atom(name, args) | Op(name, args):
                return _digest(self.describe((name, getattr(item, "dtype", ""), *args)))
            case Load(source, indices):
                return self.describe((source, *indices))
            case Const(value, dtype):
                return f"{value!r}:{dtype}"
        return repr(item)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

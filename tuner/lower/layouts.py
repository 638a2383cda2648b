"""Tells whether two programs prepare the same bytes from their constants."""

from __future__ import annotations

import hashlib

from registry.workload.scalar.expr import Const, Load, Op
from registry.workload.scalar.index import Atom, Index, Var
from tuner.lower.ir import Buffer, Function, Hint, leaves


def layouts(prepare: Function) -> dict[Buffer, tuple[str, ...]]:
    """For each output, a digest of the nests behind it, then the names of the inputs that these
    read. The same digest over the same values gives the same bytes, in any workload."""
    made: dict[Buffer, tuple[str, ...]] = {buffer: ("", buffer.name) for buffer in prepare.inputs}
    for nest in prepare.nests:
        written = dict.fromkeys(s.target.source for s in leaves(nest) if not isinstance(s, Hint))
        describer = _Describer()
        text = describer.describe(nest)
        seen = (buffer for buffer in describer.known if isinstance(buffer, Buffer))
        sources = [made.get(buffer, ("new",)) for buffer in seen]
        names = [name for source in sources for name in source[1:]]
        text += str([source[0] for source in sources])
        made |= {buffer: (_digest(f"{n}:{text}"), *names) for n, buffer in enumerate(written)}
    return {buffer: made[buffer] for buffer in prepare.outputs}


class _Describer:
    """Variables and buffers go by their order of appearance, never by name."""

    def __init__(self) -> None:
        self.known: dict[object, str] = {}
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
                facts = item.extent if isinstance(item, Var) else (item.size, item.dtype)
                return f"#{self.count}:{facts}"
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

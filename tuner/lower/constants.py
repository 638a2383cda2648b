"""Moves the nests that read only constants into a function that runs once."""

from __future__ import annotations

from collections.abc import Iterable

from registry.workload.expr import loads
from tuner.lower.ir import Block, Buffer, Function, Hint, expressions, leaves


def separate_constants(whole: Function, names: set[str]) -> tuple[Function, Function | None]:
    """The function for each call, and the one that prepares what it needs of the constants."""
    given = [buffer for buffer in whole.inputs if buffer.name in names]
    known = dict.fromkeys(given)
    once: list[Block] = []
    always: list[Block] = []
    for nest in whole.nests:
        written = {s.target.source: None for s in leaves(nest) if not isinstance(s, Hint)}
        fixed = all(buffer in known or buffer in written for buffer in touched([nest]))
        if fixed and not any(buffer in written for buffer in whole.outputs):
            once.append(nest)
            known |= written
        else:
            always.append(nest)

    bound = tuple(buffer for buffer in touched(always) if buffer in known)
    free = tuple(buffer for buffer in whole.inputs if buffer not in given)
    run = Function(free, whole.outputs, bound, tuple(always))
    made = tuple(buffer for buffer in bound if buffer not in given)
    return run, Function(tuple(given), made, (), tuple(once)) if made else None


def touched(nests: Iterable[Block]) -> list[Buffer]:
    """Every buffer that is read or written, once, in order of appearance."""
    roots = [expr for nest in nests for leaf in leaves(nest) for expr in expressions(leaf)]
    return list(dict.fromkeys(read.source for read in loads(*roots)))

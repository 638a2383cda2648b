"""Moves the nests that read only constants into a function that runs once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from registry.workload.scalar.expr import Expr, loads
from registry.workload.scalar.index import as_index
from tuner.lower.ir import Block, Buffer, For, Function, Hint, If, Parallel, expressions, leaves


def separate_constants(whole: Function, names: set[str]) -> tuple[Function, Function | None]:
    """The function for each call, and the one that prepares what it needs of the constants."""
    given = [buffer for buffer in whole.inputs if buffer.name in names]
    known = dict.fromkeys(given)
    once: list[Block] = []
    always: list[Block] = []
    writers = Counter(buffer for nest in whole.nests for buffer in _written(nest))
    for nest in whole.nests:
        written = _written(nest)
        fixed = all(buffer in known or buffer in written for buffer in touched([nest]))
        if (
            fixed
            and all(writers[buffer] == 1 for buffer in written)  # Or each call updates it.
            and not _is_dynamic(nest)
            and all(isinstance(buffer.size, int) for buffer in written)
            and not any(buffer in written for buffer in whole.outputs)
        ):
            once.append(nest)
            known |= written
        else:
            always.append(nest)

    bound = tuple(buffer for buffer in touched(always) if buffer in known)
    free = tuple(buffer for buffer in whole.inputs if buffer not in given)
    run = Function(free, whole.outputs, bound, tuple(always), whole.dims)
    made = tuple(buffer for buffer in bound if buffer not in given)
    return run, Function(tuple(given), made, (), tuple(once)) if made else None


def _written(nest: Block) -> dict[Buffer, None]:
    return {s.target.source: None for s in leaves(nest) if not isinstance(s, Hint)}


def _is_dynamic(block: Block) -> bool:
    parts: list[Expr] = []
    for statement in block:
        match statement:
            case For(_, extent, _, body):
                parts.append(extent)
            case Parallel(variables, body):
                parts += [as_index(var.extent or 0) for var in variables]
            case If(condition, then, otherwise):
                parts.append(condition)
                body = (*then, *otherwise)
            case _:
                parts += expressions(statement)
                body = ()
        if _is_dynamic(body):
            return True
    return any(var.kind == "dim" for part in parts for var in part.vars)


def touched(nests: Iterable[Block]) -> list[Buffer]:
    """Every buffer that is read or written, once, in order of appearance."""
    roots = [expr for nest in nests for leaf in leaves(nest) for expr in expressions(leaf)]
    return list(dict.fromkeys(read.source for read in loads(*roots)))

"""Cuts a tile's unrolled taps apart where keeping what they share would spill its registers.

Neighbouring taps of a window read the same values. LLVM loads each once and keeps it, even if an
accumulator must go to the stack for it. Loading it again is far cheaper.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from registry.target.cpu import spare_registers
from registry.workload.scalar.expr import Load, loads
from tuner.backends.cpu.text import FunctionText
from tuner.lower.ir import Fold, Hint, Store

Run: TypeAlias = Sequence[Store | Fold | Hint]


def split_for_registers(run: Run, registers: int) -> list[Run]:
    """The run whole, or a piece for each pass over the accumulators. No hint is repeated."""
    firsts = {s: n for n, s in reversed(list(enumerate(run))) if isinstance(s, Hint)}
    run = [s for n, s in enumerate(run) if not isinstance(s, Hint) or firsts[s] == n]
    updates = {n: s for n, s in enumerate(run) if isinstance(s, Store) and _is_update(s)}
    held = list(dict.fromkeys(store.target for store in updates.values()))
    if len(held) in (0, 1, len(updates)):
        return [run]
    in_turn = all(s.target is held[n % len(held)] for n, s in enumerate(updates.values()))
    spare = spare_registers(registers)
    if not in_turn or len(held) + _most_kept(list(updates.values())) + spare <= registers:
        return [run]
    starts = [0, *list(updates)[len(held) :: len(held)], len(run)]
    return [run[start:end] for start, end in itertools.pairwise(starts)]


def emit_fence(text: FunctionText, accumulators: Iterable[tuple[str, str]]) -> None:
    """This makes no instruction, but no sum is put off past it, and no load is kept across it."""
    text.declare("declare void @llvm.fake.use(...)")
    for kind, value in accumulators:
        text.line(f"call void (...) @llvm.fake.use({kind} {value})")
    text.line('fence syncscope("singlethread") seq_cst')


def _is_update(store: Store) -> bool:
    return store.target.source.scope == "register" and store.target in loads(store.value)


def _most_kept(updates: list[Store]) -> int:
    """How many loaded values, at most, wait for a later statement at one time."""
    spans: dict[Load, list[int]] = {}
    for n, store in enumerate(updates):
        for read in loads(store.value):
            if read is not store.target:
                spans.setdefault(read, [n, n])[1] = n
    changes = [0] * len(updates)
    for first, last in spans.values():
        changes[first] += 1
        changes[last] -= 1
    return max(itertools.accumulate(changes))

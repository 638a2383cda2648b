"""AMX's instructions as LLVM IR. They name their tile registers, so LLVM allocates none."""

from __future__ import annotations

import struct

from registry.workload.scalar.expr import Load, Op
from registry.workload.scalar.index import Index
from tuner.backends.cpu.addressing import Addressing
from tuner.backends.cpu.text import vector_literal
from tuner.lower.matrix_tiles import CONFIGURE, RESTORE

_WORD = 4  # Bytes. Strides and widths come in words.


def emit(addressing: Addressing, target: Load, operation: Op) -> None:
    if operation.op in (CONFIGURE, RESTORE):
        return _configure(addressing, target, operation)

    def argument(node: Load | Index) -> tuple[str, str]:
        if isinstance(node, Index):
            return "i64", str(node.const * _WORD)
        (offset,) = node.indices
        assert isinstance(offset, Index)
        if node.source.scope == "register":
            return "i8", str(offset.const)
        return "ptr", addressing.pointer(node.source, offset)

    given = [argument(x) for x in (target, *operation.args) if isinstance(x, Load | Index)]
    given.sort(key=lambda pair: pair[0] != "i8")  # Registers come first, even in a store.
    addressing.text.call("void", f"llvm.x86.{operation.op.partition('.')[2]}", *given)


def _configure(addressing: Addressing, registers: Load, operation: Op) -> None:
    """What is saved of a thread that had no shapes is all zeros. Loading that frees the tiles."""
    text = addressing.text
    saved, own = (
        text.hoisted((registers, n), 0, lambda: text.value("alloca <64 x i8>")) for n in range(2)
    )
    if operation.op == CONFIGURE:
        sizes = [x.const for x in operation.args if isinstance(x, Index)]
        rows, words = ([*sizes[n::2], *[0] * 16][:16] for n in range(2))
        layout = struct.pack("<B15x16H16B", 1, *(n * _WORD for n in words), *rows)
        text.line(f"store <64 x i8> {vector_literal('i8', layout)}, ptr {own}")
        text.call("void", "llvm.x86.sttilecfg", ("ptr", saved))
    text.call("void", "llvm.x86.ldtilecfg", ("ptr", own if operation.op == CONFIGURE else saved))

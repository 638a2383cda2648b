"""Where each buffer of a function lives: an argument, or a place in the call's workspace.

The workspace holds a status word, then the shared buffers, then a block for each thread, and
at last a spare cache line.
"""

from __future__ import annotations

from registry.target import CACHE_LINE
from registry.workload.scalar.index import (
    Extent,
    Index,
    Var,
    as_extent,
    as_index,
    ceil_div,
    maximum,
)
from registry.workload.scalar.ranges import simplify
from tuner.backends.cpu.addressing import Addressing
from tuner.backends.cpu.text import FunctionText
from tuner.lower.constants import touched
from tuner.lower.ir import Buffer, Function

_PAGE = 4096


class Workspace:
    def __init__(self, function: Function, threads: int) -> None:
        arguments = (*function.inputs, *function.outputs, *function.bound)
        self.dims = function.dims
        self.slots = {buffer: slot for slot, buffer in enumerate(arguments)}
        self.offsets: dict[Buffer, Index] = {}
        shared, private = as_index(CACHE_LINE), as_index(0)
        for nest in function.nests:
            own = as_index(0)  # A thread's buffers end with their nest.
            for buffer in touched([nest]):
                if (
                    (buffer.of or buffer) in self.slots
                    or buffer in self.offsets
                    or buffer.scope == "register"
                ):
                    continue
                if buffer.scope == "shared":
                    self.offsets[buffer], shared = shared, shared + _in_lines(buffer.bytes)
                else:
                    self.offsets[buffer], own = own, own + _in_lines(buffer.bytes)
            private = simplify(maximum(private, own))
        # A page apart, or the hardware's prefetcher steals lines from the next thread's block.
        self.shared_bytes = shared
        self.thread_bytes = private if private == as_index(0) else private + _PAGE
        self.bytes = as_extent(shared + threads * self.thread_bytes + CACHE_LINE)
        self.slack = frozenset(self.offsets)  # A vector may be read past the end of these.

    def sizes(self, text: FunctionText) -> dict[Var, str]:
        """Load the size of each dimension, from the vector that follows the buffers in `args`."""
        if not self.dims:
            return {}
        slot = text.value(f"getelementptr ptr, ptr %args, i64 {len(self.slots)}")
        vector = text.value(f"load ptr, ptr {slot}")
        places = [
            text.value(f"getelementptr i64, ptr {vector}, i64 {n}") for n in range(len(self.dims))
        ]
        return {d: text.value(f"load i64, ptr {p}") for d, p in zip(self.dims, places, strict=True)}

    def base(self, buffer: Buffer, addressing: Addressing, worker: str) -> str:
        text, buffer = addressing.text, buffer.of or buffer
        if buffer in self.slots:
            slot = text.value(f"getelementptr ptr, ptr %args, i64 {self.slots[buffer]}")
            return text.value(f"load ptr, ptr {slot}")
        offset = addressing.scalar(self.offsets[buffer])
        if buffer.scope == "thread":
            block = text.value(f"mul i64 {worker}, {addressing.scalar(self.thread_bytes)}")
            start = addressing.scalar(self.shared_bytes + self.offsets[buffer])
            offset = text.value(f"add i64 {block}, {start}")
        return text.value(f"getelementptr i8, ptr %workspace, i64 {offset}")


def _in_lines(size: Extent) -> Extent:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE

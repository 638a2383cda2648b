"""Where each buffer of a function lives: an argument, or a place in the call's workspace.

The workspace holds a status word, then the shared buffers, then a block for each thread.
"""

from __future__ import annotations

from tuner.cpu.text import FunctionText
from tuner.lower.constants import touched
from tuner.lower.ir import Buffer, Function

_LINE = 64
_PAGE = 4096


class Workspace:
    def __init__(self, function: Function, threads: int) -> None:
        arguments = (*function.inputs, *function.outputs, *function.bound)
        self.slots = {buffer: slot for slot, buffer in enumerate(arguments)}
        self.offsets: dict[Buffer, int] = {}
        shared, private = _LINE, 0
        for nest in function.nests:
            own = 0  # A thread's buffers end with their nest, so the next one starts afresh.
            for buffer in touched([nest]):
                if buffer in self.slots or buffer in self.offsets or buffer.scope == "register":
                    continue
                if buffer.scope == "shared":
                    self.offsets[buffer], shared = shared, shared + _rounded(buffer.bytes, _LINE)
                else:
                    self.offsets[buffer], own = own, own + _rounded(buffer.bytes, _LINE)
            private = max(private, own)
        # A page apart, or the hardware's prefetcher steals lines from the next thread's block.
        self.shared_bytes = shared
        self.thread_bytes = private + _PAGE if private else 0
        self.bytes = shared + threads * self.thread_bytes

    def base(self, buffer: Buffer, text: FunctionText, worker: str) -> str:
        if buffer in self.slots:
            slot = text.value(f"getelementptr ptr, ptr %args, i64 {self.slots[buffer]}")
            return text.value(f"load ptr, ptr {slot}")
        offset = str(self.offsets[buffer])
        if buffer.scope == "thread":
            block = text.value(f"mul i64 {worker}, {self.thread_bytes}")
            offset = text.value(f"add i64 {block}, {self.shared_bytes + self.offsets[buffer]}")
        return text.value(f"getelementptr i8, ptr %workspace, i64 {offset}")


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit

"""Vector loads and stores: contiguous, masked, strided and gathered."""

from __future__ import annotations

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Index
from tuner.backends.cpu.addressing import Addressing
from tuner.backends.cpu.text import FunctionText, suffix_of, type_of, vector_literal
from tuner.lower.ir import Buffer


def leading_mask(count: int, width: int) -> str:
    """The mask of the first `count` lanes."""
    return vector_literal("i1", (int(lane < count) for lane in range(width)))


class BufferAccess:
    """Accesses to one buffer, `width` elements at a time. A mask is an LLVM value, or None.

    Loads assume no alignment, since weights that are mapped from a checkpoint may lie at any byte.
    """

    def __init__(self, addressing: Addressing, buffer: Buffer, width: int) -> None:
        self.addressing, self.buffer, self.width = addressing, buffer, width
        self.text: FunctionText = addressing.text
        self.dtype = "uint8" if buffer.dtype == "bool" else buffer.dtype
        self.type = type_of(self.dtype, width)
        self.align = ITEM_BYTES[self.dtype]
        self._mask_type = type_of("bool", width)
        self._suffix = suffix_of(self.dtype, width)

    def pointer(self, offset: Index) -> str:
        return self.addressing.pointer(self.buffer, offset)

    def load(self, pointer: str, mask: str | None) -> str:
        if mask is not None and self.width > 1:
            return self.text.call(
                self.type,
                f"llvm.masked.load.{self._suffix}.p0",
                ("ptr align 1", pointer),
                (self._mask_type, mask),
                (self.type, "zeroinitializer"),
            )
        if mask is not None:
            # The workspace can always be read, and the value will not be used.
            pointer = self.text.value(f"select i1 {mask}, ptr {pointer}, ptr %workspace")
        return self.text.value(f"load {self.type}, ptr {pointer}, align 1")

    def load_strided(self, start: Index, stride: int, count: int) -> str:
        """Read the whole span, and pick every `stride`-th element."""
        width, span = self.width, (count - 1) * stride + 1
        result = "zeroinitializer"
        for first in range(0, span, width):
            whole = span - first >= width or self.addressing.may_read(
                self.buffer, start + first, width
            )
            mask = None if whole else leading_mask(span - first, width)
            part = self.load(self.pointer(start + first), mask)
            places = [lane * stride - first for lane in range(width)]
            picks = [width + at if 0 <= at < width else lane for lane, at in enumerate(places)]
            result = self.text.shuffle(self.type, result, part, picks)
        return result

    def gather(self, pointers: str, mask: str | None) -> str:
        return self.text.call(
            self.type,
            f"llvm.masked.gather.{self._suffix}.v{self.width}p0",
            (f"<{self.width} x ptr> align 1", pointers),
            (self._mask_type, mask or "splat (i1 1)"),
            (self.type, "zeroinitializer"),
        )

    def store(self, pointer: str, value: str, mask: str | None = None) -> None:
        if mask is None:
            self.text.line(f"store {self.type} {value}, ptr {pointer}, align {self.align}")
            return
        self.text.call(
            "void",
            f"llvm.masked.store.{self._suffix}.p0",
            (self.type, value),
            (f"ptr align {self.align}", pointer),
            (self._mask_type, mask),
        )

    def store_leading(self, start: Index, value: str, count: int) -> None:
        if count == self.width:
            self.store(self.pointer(start), value)
        elif self.text.target.isa == "avx512" and count.bit_count() > 1:
            self.store(self.pointer(start), value, leading_mask(count, self.width))
        else:
            self.store_part(start, value, "poison", list(range(count)))

    def scatter(self, pointers: str, value: str, mask: str | None) -> None:
        self.text.call(
            "void",
            f"llvm.masked.scatter.{self._suffix}.v{self.width}p0",
            (self.type, value),
            (f"<{self.width} x ptr> align {self.align}", pointers),
            (self._mask_type, mask or "splat (i1 1)"),
        )

    def store_part(self, start: Index, left: str, right: str, picks: list[int]) -> None:
        """Store these elements of the two vectors, one after another."""
        count, whole = len(picks), 1 << (len(picks) - 1).bit_length()
        masked = whole != count
        if masked and self.text.target.isa != "avx512":  # Elsewhere a masked store is slow.
            self.store_part(start, left, right, picks[: whole // 2])
            self.store_part(start + whole // 2, left, right, picks[whole // 2 :])
            return
        part = BufferAccess(self.addressing, self.buffer, whole)
        if count == 1:
            source, at = divmod(picks[0], self.width)
            value = self.text.value(f"extractelement {self.type} {(left, right)[source]}, i32 {at}")
        else:
            following = range(picks[-1] + 1, picks[-1] + 1 + part.width - count)
            spare = [min(pick, 2 * self.width - 1) for pick in following]
            value = self.text.shuffle(self.type, left, right, [*picks, *spare])
        part.store(self.pointer(start), value, leading_mask(count, whole) if masked else None)

"""Vectors that run across the rows of a buffer, stored or loaded together as a transposed block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from registry.workload.scalar.index import Index
from tuner.backends.cpu.access import BufferAccess

PIECE_BYTES = 16  # AVX2 shuffles cheaply only within each piece of this size.


class _Vector(NamedTuple):
    """`holds` says of each element which row it came from, and from which lane."""

    value: str
    holds: list[tuple[int, int]]


def store_transposed(
    memory: BufferAccess, start: Index, stride: int, rows: Sequence[str], count: int
) -> None:
    """Lane n of `rows[r]` goes to `start + n × stride + r`, for the first `count` lanes."""
    width = memory.width
    piece = min(PIECE_BYTES // memory.align, width) if memory.text.target.isa == "avx2" else width
    given = [_Vector(row, [(r, n) for n in range(width)]) for r, row in enumerate(rows)]
    places = {
        element: (vector.value, position)
        for first in range(0, len(rows), piece)
        for vector in _zipped(memory, given[first : first + piece], piece)
        for position, element in enumerate(vector.holds)
    }
    touching = stride == len(rows) and stride.bit_count() == 1
    lanes = width // stride if touching else 1
    for lane in range(0, count, lanes):
        wanted = [
            places[r, n] for n in range(lane, min(lane + lanes, count)) for r in range(len(rows))
        ]
        left, right = wanted[0][0], wanted[-1][0]
        picks = [position + width * (value != left) for value, position in wanted]
        memory.store_part(start + lane * stride, left, right, picks)


def load_transposed(memory: BufferAccess, start: Index, stride: int, count: int) -> list[str]:
    """As many rows as a piece has elements: lane n of row r is from `start + n × stride + r`."""
    width, piece = memory.width, PIECE_BYTES // memory.align
    narrow = BufferAccess(memory.addressing, memory.buffer, piece)

    def joined(lanes: range) -> str:
        if len(lanes) == 1:
            return narrow.load(narrow.pointer(start + min(lanes[0], count - 1) * stride), None)
        half = len(lanes) // 2
        kind = BufferAccess(memory.addressing, memory.buffer, half * piece).type
        halves = joined(lanes[:half]), joined(lanes[half:])
        return memory.text.shuffle(kind, *halves, list(range(len(lanes) * piece)))

    # Each piece of these vectors is a square, and transposing a square undoes itself.
    squares = [_Vector(joined(range(n, width, piece)), [(0, 0)] * width) for n in range(piece)]
    return [vector.value for vector in _zipped(memory, squares, piece)]


def _zipped(memory: BufferAccess, vectors: list[_Vector], piece: int) -> list[_Vector]:
    """Each round zips the first half of the vectors with the second, within each piece. In the end
    the elements that came from one lane are neighbours."""
    width, group = memory.width, 1 << (len(vectors) - 1).bit_length()
    vectors = vectors + [_Vector("poison", [(-1, -1)] * width)] * (group - len(vectors))
    patterns = [
        [n - n % piece + at + n % piece // 2 + n % 2 * width for n in range(width)]
        for at in (0, piece // 2)
    ]
    for _ in range(group.bit_length() - 1):
        vectors = [
            _Vector(
                memory.text.shuffle(memory.type, a.value, b.value, picks),
                [(a.holds + b.holds)[pick] for pick in picks],
            )
            for a, b in zip(vectors[: group // 2], vectors[group // 2 :], strict=True)
            for picks in patterns
        ]
    return vectors

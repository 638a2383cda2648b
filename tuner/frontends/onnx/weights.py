"""Leaves a model's weights in their files until a kernel packs them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from registry.errors import ModelError
from tuner.runtime.memory import Array

# Field numbers in onnx.proto, from the model down to the bytes of an initializer.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LEAST_BYTES = 1 << 14

Span = tuple[int, int]


class WeightFile:
    """With `hold` it stays open, so that the weights outlive the file's name. Bytes become a file
    in memory, which has no path."""

    def __init__(self, source: Path | bytes, hold: bool = True) -> None:
        self._held: int | None
        if isinstance(source, bytes):
            self.path, self._held = None, os.memfd_create("model")
            with open(self._held, "wb", closefd=False) as file:
                file.write(source)
        elif source.is_file():
            self.path, self._absolute = source, source.absolute()
            self._held = os.open(source, os.O_RDONLY) if hold else None
        else:
            raise ModelError(
                f"{str(source)!r} is not a file" if source.exists() else "no such file"
            )
        if self._held is not None:
            weakref.finalize(self, os.close, self._held)
        with self.opened() as descriptor:
            self._status = os.fstat(descriptor)
        self.size = self._status.st_size

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        if self._held is not None:
            yield self._held
            return
        try:
            with open(self._absolute, "rb", buffering=0) as file:
                yield file.fileno()
        except OSError as error:
            raise ModelError(f"cannot read {str(self.path)!r}: {error.strerror}") from None

    def read(self, offset: int, shape: tuple[int, ...], dtype: str) -> Array:
        array = np.empty(shape, np.dtype(dtype).newbyteorder("<"))
        rest = array.reshape(-1).view(np.uint8).data
        with self.opened() as descriptor:
            while rest and (count := os.preadv(descriptor, [rest], offset)):
                rest, offset = rest[count:], offset + count
            self.require_unchanged(descriptor, is_short=bool(rest))
        return array

    def part(self, span: Span) -> Array:
        return self.read(span[0], (span[1] - span[0],), "uint8")

    def require_unchanged(self, descriptor: int, is_short: bool = False) -> None:
        then, now = self._status, os.fstat(descriptor)
        same = all(
            getattr(then, x) == getattr(now, x) for x in ("st_ino", "st_size", "st_mtime_ns")
        )
        # `cp -p` puts the time of modification back, but nothing can put back the time of the
        # last change. That also moves when the file gains or loses a name, which does no harm.
        if same and now.st_ctime_ns != then.st_ctime_ns:
            same = now.st_nlink != then.st_nlink or not self._is_named(now)
        if is_short or not same:
            raise ModelError(f"{str(self.path)!r} has changed since it was loaded: load it again")

    def _is_named(self, status: os.stat_result) -> bool:
        return self._absolute.exists() and os.path.samestat(self._absolute.stat(), status)


class _Bytes(NamedTuple):
    """An open file. Mapping it would end the process if someone cut it short meanwhile."""

    descriptor: int

    def between(self, start: int, end: int) -> bytes:
        return os.pread(self.descriptor, end - start, start)


def without_weights(file: WeightFile) -> tuple[bytes, dict[int, Span]]:
    """The model's message less its large initializers' bytes, and where those lie, by position.

    Protobuf's own parser would hold the whole file in memory twice.
    """
    if not file.size:
        raise ModelError("the file is empty")
    spans: dict[int, Span] = {}
    seen = 0

    def stripped(span: Span, path: tuple[int, ...]) -> bytes:
        nonlocal seen
        kept = []
        for number, start, payload, end in _fields(data, span):
            if number != path[0] or payload is None:
                kept.append(data.between(start, end))
            elif path[1:]:
                inner = stripped((payload, end), path[1:])
                kept += [_encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner]
                seen += number == _INITIALIZER
            elif end - payload >= _LEAST_BYTES:
                spans[seen] = (payload, end)
            else:
                kept.append(data.between(start, end))
        return b"".join(kept)

    with file.opened() as opened:
        data = _Bytes(opened)
        if data.between(0, 24) == b"version https://git-lfs.":
            raise ModelError("it is only a Git LFS pointer: fetch the model with `git lfs pull`")
        message = stripped((0, file.size), (_GRAPH, _INITIALIZER, _RAW_DATA))
        file.require_unchanged(opened)
    return message, spans


def _fields(data: _Bytes, span: Span) -> Iterator[tuple[int, int, int | None, int]]:
    """Each field's number, its start, where its payload starts if it has a length, and its end."""
    start, limit = span
    while start < limit:
        tag, end = _varint(data, start, limit)
        kind, payload = tag & 7, None
        if kind == _VARINT:
            end = _varint(data, end, limit)[1]
        elif kind == _DELIMITED:
            length, payload = _varint(data, end, limit)
            end = payload + length
        elif kind in (_FIXED32, _FIXED64):
            end += 4 if kind == _FIXED32 else 8
        else:
            raise ModelError("it is not an ONNX model")
        if end > limit:
            raise ModelError("it is cut short, or is not an ONNX model")
        yield tag >> 3, start, payload, end
        start = end


def _varint(data: _Bytes, start: int, limit: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data.between(start, min(start + 10, limit))):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ModelError("it is cut short, or is not an ONNX model")


def _encoded(value: int) -> bytes:
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])

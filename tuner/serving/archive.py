"""The file of a saved model: named blocks of bytes, each with a checksum.

It has a header, the blocks, and a JSON index with each block's offset, padding, length and CRC-32.
The header has a mark, the format, the index's offset, length and CRC-32, and its own CRC-32.
"""

from __future__ import annotations

import copy
import json
import os
import re
import struct
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from registry.errors import ArgumentError, ModelError
from tuner.runtime.memory import ALIGNMENT, Array, aligned_zeros

FORMAT = 2
FIRST = "first call's "  # Starts the names of the blocks of a decoder's first phase.

_MARK = b"\x89tunebook\r\n\x1a\n\0\0\0"  # A transfer as text alters it.
_HEADER = struct.Struct("<16sIQQI")
_START = _HEADER.size + 4
_PIECE = 1 << 18  # Bytes that are checked at a time, while they are still in the CPU's cache


def path_of(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a saved model is given by its path, not by a {type(path).__name__}")
    return Path(path)


def prefix_of(position: int) -> str:
    """What starts the names of one target's blocks, in a file for several."""
    return f"target {position}: " if position else ""


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


def write(path: Path, blocks: Iterable[tuple[str, bytes | Array]]) -> None:
    """Only one block is in memory at a time. Equal blocks are written once."""
    index: dict[str, tuple[int, int, int, int]] = {}
    alike = defaultdict[object, list[str]](list)
    with path.open("w+b") as file:
        file.write(bytes(_START))
        for name, block in blocks:
            data = (
                block
                if isinstance(block, bytes)
                else np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
            )
            earlier = alike[len(data), bytes(data[:ALIGNMENT]), bytes(data[-ALIGNMENT:])]
            if same := next((x for x in earlier if _holds(file, sum(index[x][:2]), data)), None):
                index[name] = index[same]
                continue
            earlier.append(name)
            padding = bytes(-file.tell() % ALIGNMENT)
            index[name] = (
                file.tell(),
                len(padding),
                len(data),
                zlib.crc32(data, zlib.crc32(padding)),
            )
            file.writelines([padding, data])
        text = json.dumps(index).encode()
        header = _HEADER.pack(_MARK, FORMAT, file.tell(), len(text), zlib.crc32(text))
        file.write(text)
        file.seek(0)
        file.write(header + zlib.crc32(header).to_bytes(4, "little"))


def _holds(file: BinaryIO, offset: int, data: bytes | memoryview) -> bool:
    file.flush()
    pieces = ((at, bytes(data[at : at + _PIECE])) for at in range(0, len(data), _PIECE))
    return all(os.pread(file.fileno(), len(piece), offset + at) == piece for at, piece in pieces)


class Archive:
    """It stays open, so that it outlives its name. Every read is checked, so none can return what
    someone has written over it since."""

    def __init__(self, path: Path) -> None:
        self.path, self._refusal = path, f"cannot load {str(path)!r}"
        if not path.is_file():
            raise ModelError(
                f"{self._refusal}: {'it is not a file' if path.exists() else 'no such file'}"
            )
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._status = status = os.fstat(self._descriptor)
            start, length, checksum = self._header(os.pread(self._descriptor, _START, 0))
            if (size := status.st_size) != start + length:
                fault = "is cut short" if size < start + length else "has bytes added"
                sizes = f"{size:,} bytes in place of {start + length:,}"
                raise self._damaged(f"it {fault}, with {sizes}")
            text = os.pread(self._descriptor, length, start)
        except OSError as error:
            raise ModelError(f"{self._refusal}: {error.strerror}") from None
        if zlib.crc32(text) != checksum:
            raise self._damaged("its index is damaged")
        self._index: dict[str, list[int]] = json.loads(text)
        self.names = list(self._index)
        self._whole: Archive | None = None
        self.identity: tuple[object, ...]
        self.identity = status.st_dev, status.st_ino, status.st_ctime_ns, text.decode()

    def by_target(self) -> list[Archive]:
        """For each target that the file serves, an archive with only its blocks."""
        indices = defaultdict[str, dict[str, list[int]]](dict)
        for name, entry in self._index.items():
            prefix, own = re.findall(r"(?s)^(target \d+: |)(.*)", name)[0]
            indices[prefix][own] = entry
        return [self._part(prefix, index) for prefix, index in indices.items()]

    def _part(self, prefix: str, index: dict[str, list[int]]) -> Archive:
        part = copy.copy(self)
        part._index, part.names, part.identity = index, list(index), (*self.identity, prefix)
        part._whole = self  # Whose end closes the file
        return part

    def span(self, name: str) -> tuple[int, int]:
        """A block's offset and length."""
        start, padding, length, _ = self._index[name]
        return start + padding, length

    def is_sound(self, name: str, take: Callable[[int, memoryview], object] | None = None) -> bool:
        """Whether a block has its checksum. `take` is given each piece of it, with its offset."""
        start, padding, length, expected = self._index[name]
        checksum = zlib.crc32(os.pread(self._descriptor, padding, start))
        buffer, end = memoryview(bytearray(min(length, _PIECE))), start + padding + length
        for offset in range(start + padding, end, _PIECE):
            piece = buffer[: end - offset]
            if os.preadv(self._descriptor, [piece], offset) != len(piece):
                return False
            checksum = zlib.crc32(piece, checksum)
            if take:
                take(offset, piece)
        return checksum == expected

    def block(self, name: str) -> Array:
        """A copy of its bytes."""
        start, length = self.span(name)
        block = aligned_zeros((length,), "uint8")

        def take(offset: int, piece: memoryview) -> None:
            block[offset - start : offset - start + len(piece)] = piece

        if self.is_sound(name, take):
            return block
        if os.fstat(self._descriptor).st_ctime_ns != self._status.st_ctime_ns:
            raise ModelError(f"{str(self.path)!r} has changed since it was loaded: load it again")
        raise self._damaged(f"it is damaged between bytes {start:,} and {start + length:,}")

    def json(self, name: str) -> Any:
        return json.loads(self.block(name).tobytes())

    def _header(self, data: bytes) -> tuple[int, int, int]:
        if data.startswith(b"version https://git-lfs."):
            raise ModelError(f"{self._refusal}: it is only a Git LFS pointer. Run `git lfs pull`.")
        if not data or not _MARK.startswith(data[: len(_MARK)]):
            raise ModelError(
                f"{self._refusal}: it is not a saved model. `run.save` and `tunebook compile` "
                "write those, and `load_onnx` reads ONNX files."
            )
        if len(data) < _START:
            raise self._damaged("it is cut short")
        if zlib.crc32(data[: _HEADER.size]) != int.from_bytes(data[_HEADER.size :], "little"):
            raise self._damaged("its header is damaged")
        _, version, start, length, checksum = _HEADER.unpack_from(data)
        if version > FORMAT:
            raise ModelError(
                f"{self._refusal}: it has format {version}, and this release reads up to "
                f"{FORMAT}. Upgrade tunebook."
            )
        return start, length, checksum

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._refusal}: {fault}. Copy it again, or save it again.")

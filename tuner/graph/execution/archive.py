"""The file of a saved model: named blocks of bytes, each with a checksum, that are mapped in place.

It has a header, the blocks, and a JSON index with each block's offset, padding, length and CRC-32.
The header has a mark, the format, the index's offset, length and CRC-32, and its own CRC-32.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from registry.target import host
from tuner.graph.errors import ModelError
from tuner.runtime.memory import ALIGNMENT, Array

FORMAT = 1

_MARK = b"\x89tunebook\r\n\x1a\n\0\0\0"  # A transfer as text alters it.
_HEADER = struct.Struct("<16sIQQI")
_START = _HEADER.size + 4
_MOST_THREADS = 8


def path_of(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"a saved model is given by its path, not by a {type(path).__name__}")
    return Path(path)


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


def write(path: Path, blocks: Iterable[tuple[str, bytes | Array]]) -> None:
    """Only one block is in memory at a time."""
    index = {}
    with path.open("wb") as file:
        file.write(bytes(_START))
        for name, block in blocks:
            data = (
                block
                if isinstance(block, bytes)
                else np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
            )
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


class Archive:
    """Other threads check the blocks while the caller goes on."""

    def __init__(self, path: Path) -> None:
        self._refusal = f"cannot load {str(path)!r}"
        if not path.is_file():
            raise ModelError(
                f"{self._refusal}: {'it is not a file' if path.exists() else 'no such file'}"
            )
        try:
            with path.open("rb") as file:
                start, length, checksum = self._header(file.read(_START))
                self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"{self._refusal}: {error.strerror}") from None
        if (size := len(self._pages)) != start + length:
            fault = "is cut short" if size < start + length else "has bytes added"
            raise self._damaged(f"it {fault}, with {size:,} bytes in place of {start + length:,}")
        if zlib.crc32(text := self._pages[start:]) != checksum:
            raise self._damaged("its index is damaged")
        self._index: dict[str, list[int]] = json.loads(text)
        self._sound: set[str] = set()
        unchecked = iter(self._index)

        def check() -> None:
            for name in unchecked:
                self._is_sound(name)

        count = min(host.threads(), _MOST_THREADS)
        self._checkers = [threading.Thread(target=check, daemon=True) for _ in range(count)]
        for thread in self._checkers:
            thread.start()

    def is_whole(self) -> bool:
        for thread in self._checkers:
            thread.join()
        self._pages.madvise(mmap.MADV_DONTNEED)  # Many pages are never looked at again.
        return len(self._sound) == len(self._index)

    def block(self, name: str) -> Array:
        """Its bytes, read-only, in pages that all processes which map the file share."""
        start, padding, length, _ = self._index[name]
        if not self._is_sound(name):
            end = start + padding + length
            raise self._damaged(f"it is damaged between bytes {start:,} and {end:,}")
        return np.frombuffer(self._pages, np.uint8, length, start + padding)

    def json(self, name: str) -> Any:
        return json.loads(self.block(name).tobytes())

    def _is_sound(self, name: str) -> bool:
        start, padding, length, checksum = self._index[name]
        data = memoryview(self._pages)[start : start + padding + length]
        if name not in self._sound and zlib.crc32(data) == checksum:
            self._sound.add(name)
        return name in self._sound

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
                f"{self._refusal}: it has format {version}, and this release reads up to {FORMAT}. "
                "Upgrade tunebook."
            )
        return start, length, checksum

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._refusal}: {fault}. Copy it again, or save it again.")

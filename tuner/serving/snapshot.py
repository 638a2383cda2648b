"""A checked copy in memory of what a loaded model runs on, which a user's processes share.

A mapping of the file itself would change, or fault, when someone copies over the file. The copy is
a file in memory that ends with its last user. Each user leaves an empty note in the cache folder,
named after its descriptor, through which the next one opens the same pages.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from io import FileIO

import numpy as np

from registry.errors import ModelError
from registry.target import host
from tuner.runtime import cache
from tuner.runtime.memory import Array
from tuner.serving.archive import Archive

_MOST_THREADS = 8
_LONGEST_NAME = 249  # Of a file in memory


class Snapshot:
    """Other threads check every block, and copy those `kept`, while the caller goes on."""

    def __init__(self, archive: Archive, kept: Sequence[str]) -> None:
        self._archive, self._kept, self._key = archive, set(kept), cache.plain_key(archive.identity)
        self._sound: set[str] = set()
        self._failure: OSError | None = None
        shared = _shared(self._key)
        name = os.fsencode(f"{self._key} {archive.path.absolute()}")[:_LONGEST_NAME]
        self._is_new, flags = shared is None, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
        self._file = shared or FileIO(os.memfd_create(os.fsdecode(name), flags), "r+")
        self._close = weakref.finalize(self, self._file.close)
        unchecked = iter(archive.names)
        self._checkers = [
            threading.Thread(target=self._check, args=(unchecked,), daemon=True)
            for _ in range(min(host.threads(), _MOST_THREADS))
        ]
        for thread in self._checkers:
            thread.start()

    def blocks(self) -> dict[str, Array] | None:
        """The kept blocks, read-only. None if any block of the file is damaged."""
        for thread in self._checkers:
            thread.join()
        if self._failure:
            raise ModelError(f"cannot load {str(self._archive.path)!r}: {self._failure.strerror}")
        if len(self._sound) < len(self._archive.names):
            return None
        file = self._file
        if self._is_new:
            fcntl.fcntl(
                file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK
            )  # Which says that it is finished
            _announce(self._key, file)
            file = _shared(self._key) or file  # Of workers that start together, the first wins.
        if file is self._file:
            self._close.detach()
        _announce(self._key, file)
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        weakref.finalize(pages, file.close)
        spans = {name: self._archive.span(name) for name in self._kept}
        return {name: np.frombuffer(pages, np.uint8, n, at) for name, (at, n) in spans.items()}

    def _check(self, names: Iterator[str]) -> None:
        try:
            for name in names:
                is_copied = self._is_new and name in self._kept
                if self._archive.is_sound(name, self._write if is_copied else None):
                    self._sound.add(name)
        except OSError as error:
            self._failure = error

    def _write(self, offset: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._file.fileno(), data, offset)
            offset, data = offset + count, data[count:]


def _announce(key: str, file: FileIO) -> None:
    with contextlib.suppress(OSError):  # Without a cache folder, the copy is this process's alone.
        (cache.folder("loaded") / f"{key}.{os.getpid()}.{file.fileno()}").touch(0o600)


def _shared(key: str) -> FileIO | None:
    """The oldest finished copy that some process still has. Notes that lead nowhere are removed."""
    notes = []
    with contextlib.suppress(OSError):
        for note in cache.folder("loaded").iterdir():
            with contextlib.suppress(OSError, ValueError):
                own, process, descriptor = note.name.split(".")
                if not _is_copy(path := f"/proc/{int(process)}/fd/{int(descriptor)}", own):
                    note.unlink()
                elif own == key:
                    notes.append((note.stat().st_mtime_ns, path))
    for _, path in sorted(notes):
        with contextlib.suppress(OSError), contextlib.ExitStack() as unwanted:
            file = unwanted.enter_context(FileIO(path))
            # The descriptor may have come to mean something else since it was looked at.
            if (
                _is_copy(f"/proc/self/fd/{file.fileno()}", key)
                and os.fstat(file.fileno()).st_uid == os.geteuid()
                and fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            ):
                unwanted.pop_all()
                return file
    return None


def _is_copy(link: str, key: str) -> bool:
    try:
        return os.readlink(link).startswith(f"/memfd:{key} ")
    except OSError:
        return False

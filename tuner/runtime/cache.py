"""Compiled code on disk: one checksummed file for each key, in a folder of bounded size.

The cache only ever saves time. Whatever is wrong with it, the code is compiled as if it were empty.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from registry.errors import ArgumentError
from tuner.runtime.program import COMPILER

DEFAULT_MEGABYTES = 512

_ROOT = Path(__file__).resolve().parents[2]
# Whatever has a say in an entry. The rules have one in which variants a dynamic kernel keeps.
_SOURCES = (
    *(f"registry/{name}" for name in ("workload", "schedule", "rules")),
    *(f"tuner/{name}" for name in ("runtime", "lower", "backends", "kernel")),
)
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")
_CHECKSUM_BYTES = 32
_SLACK = 8  # Trimming frees this fraction of the limit, so that it need not follow every write.

_room: dict[Path, int] = {}  # Bytes that this process may write before it looks at the size again.


def key(*parts: object) -> str:
    """The name of the code that these JSON values and this compiler determine."""
    return hashlib.sha256(json.dumps([_compiler(), *parts]).encode()).hexdigest()


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under a `key`; failing that, the result of `make`, which is then stored."""
    folder, limit = location(), _limit()
    if folder is None or not limit:
        return make()
    with contextlib.suppress(OSError, zlib.error), _opened(folder) as directory:
        if (found := _read(directory, name)) is not None:
            return found
    made = make()
    with contextlib.suppress(OSError), _opened(folder) as directory:
        if not _edited_since_start():
            _room[folder] = _room.get(folder, 0) - _write(directory, name, made)
            if _room[folder] < 0:
                _trim(directory, limit - limit // _SLACK)
                _room[folder] = limit // _SLACK
    return made


def location() -> Path | None:
    if given := os.environ.get("TUNEBOOK_CACHE_DIR"):
        return Path(os.path.expanduser(given))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "tunebook")
    return None


def _limit() -> int:
    text = os.environ.get("TUNEBOOK_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise ArgumentError(
            f"TUNEBOOK_CACHE_MB must be a whole number of megabytes, not {text!r}; "
            "0 turns the cache off"
        )
    return int(text) << 20


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """The entries' directory. They are run as they are, so nobody else may be able to write one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(folder)
    (folder / "code").mkdir(0o700, exist_ok=True)
    # Everything goes through this descriptor, so the directory that is checked is the one used.
    directory = os.open(folder / "code", os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(directory)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(folder)
        yield directory
    finally:
        os.close(directory)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def _read(directory: int, name: str) -> bytes | None:
    with open(name, "rb", opener=functools.partial(os.open, dir_fd=directory)) as file:
        checksum, body = file.read(_CHECKSUM_BYTES), file.read()
        if checksum != _checksum(name, body):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(file.fileno())
    return zlib.decompress(body)


def _write(directory: int, name: str, content: bytes) -> int:
    """Racing writers store the same bytes. A crash needs no fsync: the checksum finds its harm."""
    body = zlib.compress(content, 1)
    draft = f"{name}.{os.urandom(8).hex()}.tmp"
    opener = functools.partial(os.open, mode=0o600, dir_fd=directory)
    try:
        with open(draft, "xb", opener=opener) as file:
            file.write(_checksum(name, body) + body)
        os.replace(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=directory)
    return _CHECKSUM_BYTES + len(body)


def _trim(directory: int, limit: int) -> None:
    """Keep what was used last. Drafts that a killed writer left age out like any entry."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=directory)
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=directory)


@functools.cache
def _source_files() -> list[Path]:
    found = (path for folder in _SOURCES for path in (_ROOT / folder).rglob("*"))
    code = [path for path in found if path.suffix in (".py", ".ll", ".cu", ".cuh")]
    return sorted(path for path in (*code, _ROOT / "registry/target.py") if path.is_file())


@functools.cache
def _compiler() -> str:
    """The source stands for the package's version, which a checkout keeps while it is edited."""
    digest = hashlib.sha256(repr((COMPILER, llvmlite.__version__, llvm.llvm_version_info)).encode())
    for path in _source_files():
        with contextlib.suppress(OSError):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _edited_since_start() -> bool:
    """If so, the compiler that is running may not be the one whose source is in the keys."""
    now = time.time()
    return any(_STARTED <= path.stat().st_ctime <= now for path in _source_files())


def _start_of_process() -> float:
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (AttributeError, OSError, IndexError, ValueError):
        return time.time()
    return time.time() - max(age, 0)


_STARTED = _start_of_process()

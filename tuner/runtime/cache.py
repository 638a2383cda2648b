"""Compiled code on disk: one checksummed file for each key, in a folder of bounded size.

The cache only ever saves time. Whatever is wrong with it, the code is compiled as if it were empty.
A key covers all of the compiler's source files, so a process stops writing entries once those are
edited under it. The entries that were used longest ago go first.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import llvmlite
import platformdirs
from llvmlite import binding as llvm

from registry.errors import ArgumentError

DEFAULT_MEGABYTES = 512

_ROOT = Path(__file__).resolve().parents[2]
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+\.tmp)?")
_CHECKSUM_BYTES = 32
_SLACK = 8  # Trimming frees this fraction of the limit, so that it need not follow every write.

_room: dict[Path, int] = {}  # Bytes that this process may write before it looks at the size again.


def key(*parts: object) -> str:
    """The name of the code that these JSON values and this compiler determine."""
    return plain_key(_compiler(), *parts)


def plain_key(*parts: object) -> str:
    """As `key`, for code that these values and LLVM alone determine. No source file is read."""
    versions = llvmlite.__version__, llvm.llvm_version_info
    return hashlib.sha256(json.dumps([versions, *parts]).encode()).hexdigest()


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """What is stored under a `key`; failing that, the result of `make`, which is then stored."""
    found = find(name)
    return store(name, make()) if found is None else found


def find(name: str) -> bytes | None:
    with contextlib.suppress(OSError, zlib.error):
        return _read(folder("code") / name)
    return None


def store(name: str, made: bytes) -> bytes:
    with contextlib.suppress(OSError):
        if (limit := size_limit()) and not _edited_since_start():
            entries = folder("code")
            _room[entries] = _room.get(entries, 0) - _write(entries / name, made)
            if _room[entries] < 0:
                trim(entries, limit - limit // _SLACK)
                _room[entries] = limit // _SLACK
    return made


def location() -> Path:
    """Raises `OSError` if it is to be in a home folder that this user does not have."""
    given = os.environ.get("TUNEBOOK_CACHE_DIR")
    with contextlib.suppress(RuntimeError):
        return (Path(given) if given else platformdirs.user_cache_path("tunebook")).expanduser()
    raise FileNotFoundError


def folder(name: str) -> Path:
    """What is in it is trusted, so nobody else may be able to write there. Raises `OSError` if
    there is no such place, or if the cache is turned off."""
    if not size_limit():
        raise FileNotFoundError
    for each in (root := location(), inner := root / name):
        each.mkdir(0o700, parents=True, exist_ok=True)
        _require_ours(each.stat(), private=each is inner)
    return inner


def size_limit(variable: str = "TUNEBOOK_CACHE_MB", default: int = DEFAULT_MEGABYTES) -> int:
    """In bytes, from a variable of the environment that gives it in megabytes."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise ArgumentError(
            f"{variable} must be a whole number of megabytes, not {text!r}; 0 turns the cache off"
        )
    return int(text) << 20


def _require_ours(status: os.stat_result, private: bool = True) -> None:
    if status.st_uid != os.geteuid() or (
        private and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        _require_ours(os.fstat(file.fileno()))  # The folder may have been swapped since its check.
        checksum, body = file.read(_CHECKSUM_BYTES), file.read()
        if checksum != _checksum(path.name, body):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(file.fileno())
    return zlib.decompress(body)


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Where to write what then takes its place. Racing writers store the same bytes. A crash needs
    no fsync: a checksum finds its harm."""
    with (
        contextlib.suppress(FileNotFoundError),  # A draft that is renamed is not to be removed.
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp") as file,
    ):
        yield Path(file.name)
        os.replace(file.name, path)


def _write(path: Path, content: bytes) -> int:
    body = zlib.compress(content, 1)
    with draft_of(path) as draft:
        draft.write_bytes(_checksum(path.name, body) + body)
    return _CHECKSUM_BYTES + len(body)


def trim(folder: Path, limit: int) -> None:
    """Keep what was used last. Drafts that a killed writer left age out like any entry."""
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            with contextlib.suppress(OSError):
                (folder / name).unlink()


@functools.cache
def _source_files() -> list[Path]:
    """All of both packages, so that no move or new pass can leave a stale entry in use."""
    found = (path for package in ("registry", "tuner") for path in (_ROOT / package).rglob("*"))
    return sorted(path for path in found if path.suffix in (".py", ".ll") and path.is_file())


@functools.cache
def _compiler() -> str:
    """The source stands for the package's version, which a checkout keeps while it is edited."""
    digest = hashlib.sha256()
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

"""Write a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A name in a new folder beside `path`. Nothing is left of it, nor of folders made in vain."""
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(suffix=".partial", prefix=".", dir=path.parent) as own:
            yield Path(own, path.name[:100])
    finally:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write what takes the place of `path` if all goes well. A pipe or a device is
    written in place."""
    if os.path.exists(path) and not os.path.isfile(path):
        yield path
        return
    real = Path(os.path.realpath(path))  # Replace what a link points to, not the link.
    with scratch_beside(real) as scratch:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        if real.exists():
            shutil.copymode(real, scratch)
        os.replace(scratch, real)

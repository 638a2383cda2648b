"""Exported and quantised networks are written once, into the user's cache."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

CACHE = platformdirs.user_cache_path("tunebook-models")


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """Each file has a folder of its own, which gets its name only once it is complete."""
    if not (home := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        write(draft / f"{name}.onnx")
        draft.rename(home)
    return home / f"{name}.onnx"

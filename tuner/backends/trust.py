"""Remembers the kinds of GPU on which `scripts/gpu-check` has passed.

The note is an entry of the code cache, so it holds for this user and this very compiler.
"""

from __future__ import annotations

from registry.target import Target
from tuner.runtime import cache


def is_trusted(target: Target | str) -> bool:
    target = Target.parse(target)
    return target.kind == "cpu" or cache.find(_key(target)) is not None


def trust(target: Target) -> None:
    cache.store(_key(target), b"passed")


def _key(target: Target) -> str:
    return cache.key("gpu-check", str(target))

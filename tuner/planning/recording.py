"""Collects what `torch.compile`'s models are called with, while a user's function calls them."""

from __future__ import annotations

import contextvars
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from registry.dispatch.context import MissWarning
from registry.errors import ArgumentError
from tuner.graph.model import Model
from tuner.planning.samples import Feeds

_MOST_CALLS = 96  # Of each model

_calls = contextvars.ContextVar[dict[Model, list[Feeds]] | None]("calls", default=None)


def recorded(function: Callable[[], object]) -> dict[Model, list[Feeds]]:
    token = _calls.set(calls := defaultdict[Model, list[Feeds]](list))
    try:
        with warnings.catch_warnings(action="ignore", category=MissWarning):
            function()
    finally:
        _calls.reset(token)
    if not calls:
        raise ArgumentError(
            "the function in samples ran no compiled graph: have it call the module that "
            'torch.compile(..., backend="tunebook") returned, under torch.no_grad()'
        )
    return calls


def is_recording() -> bool:
    return _calls.get() is not None


def record(model: Model, feeds: Mapping[str, Any]) -> None:
    """Arrays are copied, since their owners may write to them again."""
    if (calls := _calls.get()) is not None and len(calls[model]) < _MOST_CALLS:
        calls[model].append({name: np.array(x) for name, x in feeds.items()})

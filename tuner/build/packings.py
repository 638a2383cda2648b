"""Lets models that are made from the same weights keep one packed copy of them."""

from __future__ import annotations

import contextvars
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from registry.schedule import Schedule, Task
from tuner.kernel.selection import Selection, select
from tuner.kernel.variants import layout_decisions

_T = TypeVar("_T")


class Packings:
    """`arrays` has what some live model has packed, by its layout and the bytes it came from."""

    def __init__(self) -> None:
        self.arrays: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._leaders: dict[object, dict[str, Schedule]] = defaultdict(dict)

    def around(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call the function. Models that it builds, then or later, share these."""
        token = open_packings.set(self)
        try:
            return function(*args)
        finally:
            open_packings.reset(token)

    def select(self, task: Task, constants: Collection[str]) -> Selection:
        """As `select`, but defaults take the layout of an earlier layer with such constants."""
        if not constants:
            return select(task, constants)
        inputs = task.workload.inputs
        leaders = self._leaders[tuple((x.name, x.shape, x.dtype) for x in inputs if x.constant)]
        selection = select(task, constants, leaders=list(leaders.values()))
        for variant in selection.variants:
            if variant.choice.how == "kept":
                schedule = variant.sample.resolution.schedule
                leaders.setdefault(repr(layout_decisions(schedule)), schedule)
        return selection


open_packings = contextvars.ContextVar[Packings | None]("packings", default=None)

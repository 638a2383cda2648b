"""Keeps something that is compiled at its first call in step with the blocks around later calls."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from registry.dispatch import context
from registry.dispatch.context import Context, Scope
from registry.dispatch.resolution import Resolution
from registry.dispatch.sources import StoredSource
from registry.schedule import Task

_Made = TypeVar("_Made")


class _Recorder(Context):
    """Stands in for the open blocks during a compilation, and keeps its answers for later ones."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.sources, scope.share, scope.on_miss, context.is_strict_here())
        self.counters = scope.counters
        self.events: list[Callable[[Context], object]] = []

    def note(self, answer: Resolution) -> None:
        self.events.append(lambda block: block.note(answer))

    def note_call(self, task: Task, sizes: context.Sizes) -> bool:
        if is_new := super().note_call(task, sizes):
            self.events.append(lambda block: block.note_call(task, sizes))
        return is_new


class Recompiler(Generic[_Made]):
    """Holds what `make` compiles. It compiles again when a dispatch block is entered whose sources
    could give other schedules. Outside every block, it keeps what it has."""

    def __init__(self, make: Callable[[], _Made]) -> None:
        self._make, self._lock = make, threading.RLock()
        self._made: list[_Made] = []
        self._recorder: _Recorder | None = None
        self._entries: object = None
        self._stamp: object = None
        self._logged = 0

    def current(self, own: Context | None = None) -> _Made:
        """The up-to-date compilation. `own` is an extra block, entered inside any that are open."""
        entries = [(block, block.entries) for block in context.open_blocks()]
        if self._made and entries in ([], self._entries):
            return self._made[0]
        with self._lock:
            outer = context.open_scope()
            with own or contextlib.nullcontext():
                scope, strict = context.open_scope(), context.is_strict_here()
            scope = outer._replace(sources=scope.sources) if outer and scope else scope
            self._logged, stamp = 0, scope and (_stamp(scope), strict)
            try:
                if not self._made or stamp != self._stamp:
                    self._made, self._stamp = [self._made_under(scope)], stamp
                self._entries = entries
            finally:
                self.log_answers()
            return self._made[0]

    def log_answers(self) -> None:
        """Log the new answers in the open blocks. Running dynamic sizes can add misses."""
        events = self._recorder.events if self._recorder else []
        if len(events) > self._logged and (scope := context.open_scope()):
            logged, self._logged = self._logged, len(events)
            for tell, block in itertools.product(events[logged:], scope.listeners):
                tell(block)

    def _made_under(self, scope: Scope | None) -> _Made:
        if scope is None:
            return self._make()
        self._recorder, self._stamp = _Recorder(scope), None
        with context.only(self._recorder):
            return self._make()


def _stamp(scope: Scope) -> object:
    sources = [
        (x.registry.location, x.registry.last_change(), x.strict)
        if isinstance(x, StoredSource)
        else x
        for x in scope.sources
    ]
    return sources, scope.share, scope.on_miss, scope.counters

"""The `dispatch` block, and `resolve`, which answers a task under the blocks that are open."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

from registry.dispatch.plan_resolution import PlanResolution
from registry.dispatch.relatives import nearest_record
from registry.dispatch.resolution import CustomResolution, Resolution
from registry.dispatch.sharing import compete
from registry.dispatch.sources import (
    Source,
    SourceLike,
    StoredSource,
    adopt,
    as_source,
    require_strict,
)
from registry.errors import ArgumentError, DispatchError
from registry.rules import default_schedule
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from registry.workload.files import write_workloads

MissHandler: TypeAlias = Callable[[Task], Schedule | None]
OnMiss: TypeAlias = Literal["default", "warn", "error"] | MissHandler

Sizes: TypeAlias = Mapping[str, int]
_Tasks: TypeAlias = dict[tuple[Workload, Target], Task]
_Answer = TypeVar("_Answer", Resolution, CustomResolution)

MOST_LOGGED = 1024  # A block may stay open for the life of a server.

# Outermost first. A tuple, so that an asyncio task's copy is not changed by its parent.
_open: ContextVar[tuple[Context, ...]] = ContextVar("dispatch_contexts", default=())
# For answers that hold until a block is entered or left. It is None outside every block.
memo: ContextVar[dict[object, Any] | None] = ContextVar("dispatch_memo", default=None)
_handling_miss: ContextVar[bool] = ContextVar("dispatch_handling_miss", default=False)


class MissWarning(UserWarning):
    """No source had a schedule for a task, and the default is used."""


@runtime_checkable
class Counting(Protocol):
    """An `on_miss` that only counts, as `db.want` does. It hears of shared answers too."""

    def tally(self, task: Task, sizes: Sizes) -> None: ...


class Lookup(Protocol[_Answer]):
    """Where `serve` finds the answers for one task: a workload, or a call of a user's kernel."""

    task: Any  # As `on_miss` gets it
    stacklevel: int  # From the policy for a miss up to the user's code

    def own(self, source: Source, notes: list[str]) -> _Answer | None:
        """The manual or exact answer of one source."""

    def shared_or_default(
        self, stores: Sequence[StoredSource], share: bool, notes: list[str]
    ) -> _Answer: ...

    def adopt(self, miss: _Answer, given: object, stores: Sequence[StoredSource]) -> _Answer:
        """The answer for what `on_miss` gave. If that was tuned and stored, it names the record."""


class Context:
    """Made by `dispatch`. It may be entered again, and from several threads at once."""

    def __init__(
        self, sources: Sequence[Source], share: bool, on_miss: OnMiss, strict: bool = False
    ) -> None:
        self.counters = [on_miss] if isinstance(on_miss, Counting) else list[Counting]()
        self._on_miss: OnMiss = "default" if self.counters else on_miss
        self._sources, self._share = tuple(sources), share
        self.strict = strict
        self._log: deque[Resolution] = deque(maxlen=MOST_LOGGED)
        self._plans: deque[PlanResolution] = deque(maxlen=MOST_LOGGED)
        self._misses: _Tasks = {}
        self._shared: _Tasks = {}
        self._untuned: _Tasks = {}
        self._calls: dict[tuple[Workload, Target], tuple[Task, dict[object, Sizes]]] = {}
        self.entries = 0
        self._exits = 0

    def __enter__(self) -> Self:
        self.entries += 1
        _open.set((*_open.get(), self))
        memo.set({})
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits += 1
        # Not a reset to the state at entry: generators can leave their blocks in any order.
        blocks = list(_open.get())
        if self in blocks:
            del blocks[len(blocks) - 1 - blocks[::-1].index(self)]
            _open.set(tuple(blocks))
            memo.set({} if blocks else None)

    @property
    def is_open(self) -> bool:
        """In any thread."""
        return self.entries > self._exits

    @property
    def resolutions(self) -> list[Resolution]:
        """The latest answers given inside this block or one nested in it, oldest first."""
        return list(self._log)

    @property
    def plans(self) -> list[PlanResolution]:
        """The latest plans that models were given, oldest first."""
        return list(self._plans)

    @property
    def misses(self) -> list[Task]:
        """The tasks that no source answered, each once."""
        return list(self._misses.values())

    @property
    def shared(self) -> list[Task]:
        """The tasks that got a schedule made for something else, each once."""
        return list(self._shared.values())

    @property
    def untuned(self) -> list[Task]:
        """The misses and the shared answers: what `tuner.tune` could improve."""
        return list(self._untuned.values())

    def note(self, answer: Resolution) -> None:
        self._log.append(answer)
        task = answer.task
        if answer.missed or answer.kind == "shared":
            for tasks in (self._misses if answer.missed else self._shared, self._untuned):
                tasks.setdefault((task.workload, task.target), task)

    def note_plan(self, answer: PlanResolution) -> None:
        self._plans.append(answer.without_calibration())

    def note_call(self, task: Task, sizes: Sizes) -> bool:
        """A dynamic kernel has run at sizes that it has no schedule of its own for. The first of
        each doubling is kept, and for those this is True."""
        first, known = self._calls.setdefault((task.workload, task.target), (task, {}))
        sizes = _renamed(sizes, first)
        return known.setdefault(tuple(n.bit_length() for n in sizes.values()), sizes) is sizes

    def sizes_called(self, task: Task) -> list[Sizes]:
        _, known = self._calls.get((task.workload, task.target), (task, {}))
        return [_renamed(sizes, task) for sizes in known.values()]

    def lacking(self) -> list[tuple[Task, Sizes]]:
        """The tasks of `untuned` that have fixed sizes, and dynamic ones as they were called."""
        found = [(task, sizes) for task, known in self._calls.values() for sizes in known.values()]
        called = {task.workload.bind(**sizes) for task, sizes in found}
        fixed = (x for x in self.untuned if isinstance(x, Task) and not x.workload.dims)
        return [*((task, {}) for task in fixed if task.workload not in called), *found]

    def write_untuned(self, path: str | os.PathLike[str]) -> None:
        """Write the workloads of `untuned` as a file that `tunebook tune` reads."""
        tasks = (task for task in reversed(self.untuned) if isinstance(task, Task))
        named = {task.workload: _under_its_name(task) for task in tasks}
        write_workloads(path, reversed(named.values()))

    def __repr__(self) -> str:
        sources = "".join(f"{source}, " for source in self._sources)
        strict = ", strict=True" * self.strict
        return f"<dispatch {sources}share={self._share}, on_miss={self._on_miss!r}{strict}>"


class Scope(NamedTuple):
    """The open blocks, taken together. `listeners` are those that keep a log of the answers."""

    sources: list[Source]
    share: bool
    on_miss: OnMiss
    listeners: list[Context]

    @property
    def counters(self) -> list[Counting]:
        return list(dict.fromkeys(x for block in self.listeners for x in block.counters))

    def log(self, answers: Sequence[Any]) -> None:
        for block in self.listeners:
            for answer in answers:
                block.note(answer)


def open_blocks() -> tuple[Context, ...]:
    return _open.get()


@contextlib.contextmanager
def only(block: Context) -> Iterator[None]:
    """The blocks that are open now are hidden, and this one stands in their place."""
    outer = _open.set((block,))
    try:
        yield
    finally:
        _open.reset(outer)


def is_strict_here() -> bool:
    return any(block.strict for block in _open.get())


def open_scope() -> Scope | None:
    blocks = list(dict.fromkeys(reversed(_open.get())))
    if not blocks:
        return None
    sources = [source for block in blocks for source in block._sources]
    if is_strict_here():
        sources = [dataclasses.replace(source, strict=True) for source in sources]
    if _handling_miss.get():  # A handler may compile the very task that it was called for.
        return Scope(sources, blocks[0]._share, "default", [])
    return Scope(sources, blocks[0]._share, blocks[0]._on_miss, blocks)


def dispatch(
    *sources: SourceLike, share: bool = True, on_miss: OnMiss = "default", strict: bool = False
) -> Context:
    """A `with` block in which `resolve` and `tuner.compile` take their schedules from `sources`.

    A source is a `Registry`, the path or URL of one, or a `schedule_fn(task, sch)`. Nested blocks
    pool their sources, the inner ones first; `share` and `on_miss` are the innermost block's.
    Anywhere inside a `strict` block, no rewrite that mixes elements is served or tuned: such
    records are passed over, and a function that gives one raises `DispatchError`.

    A registry's new records and pins apply from the next request on. An asyncio task starts with
    the blocks of its creator, and a thread with none.
    """
    for name, flag in (("share", share), ("strict", strict)):
        if not isinstance(flag, bool):
            raise ArgumentError(f"{name} must be True or False, not {flag!r}")
    is_policy = isinstance(on_miss, str) and on_miss in ("default", "warn", "error")
    if not (is_policy or callable(on_miss)):
        raise ArgumentError(
            "on_miss must be 'default', 'warn', 'error' or a function from a task to a schedule, "
            f"not {on_miss!r}"
        )
    return Context([as_source(source) for source in sources], share, on_miss, strict)


def resolve(workload: Workload | Task | str, target: Target | str = "cpu") -> Resolution:
    """The schedule that `tuner.compile` would use here, and why. Nothing is compiled."""
    task = Task.of(workload, target)
    _ = task.workload.sizes  # Refuses a dynamic workload, and says how to bind it.
    return serve(_ScheduleLookup(task))


def serve(lookup: Lookup[_Answer]) -> _Answer:
    """The one dispatch: ask the open blocks' sources, handle a miss, and log the answer."""
    if (scope := open_scope()) is None:
        note = "No dispatch block is open, so no source was asked."
        return dataclasses.replace(lookup.shared_or_default((), False, []), notes=(note,))

    answer = _ask(lookup, scope.sources, scope.share)
    try:
        if answer.missed:
            answer = _after_miss(lookup, answer, scope.on_miss, scope.sources)
        return answer
    finally:
        scope.log([answer])
        if isinstance(lookup.task, Task) and (answer.missed or answer.kind == "shared"):
            for counter in scope.counters:
                counter.tally(lookup.task, {})


def ask(task: Task, sources: Sequence[Source], share: bool) -> Resolution:
    """The first source's own answer, else a shared one, else a miss. Nothing is logged."""
    return _ask(_ScheduleLookup(task), sources, share)


def after_miss(miss: Resolution, on_miss: OnMiss, sources: Sequence[Source]) -> Resolution:
    return _after_miss(_ScheduleLookup(miss.task), miss, on_miss, sources)


def _ask(lookup: Lookup[_Answer], sources: Sequence[Source], share: bool) -> _Answer:
    notes = [] if sources else ["The dispatch block has no sources."]
    answer = next(filter(None, (lookup.own(source, notes) for source in sources)), None)
    if answer is None:
        if (stores := _stores(sources)) and not share:
            notes.append("Sharing is turned off.")
        answer = lookup.shared_or_default(stores, share, notes)
    return dataclasses.replace(answer, notes=tuple(notes)) if notes else answer


def _after_miss(
    lookup: Lookup[_Answer], miss: _Answer, on_miss: OnMiss, sources: Sequence[Source]
) -> _Answer:
    if on_miss == "error":
        raise DispatchError(
            f"{miss.explain_miss()}\nTune it, or pass on_miss='default' to use the default."
        )
    if on_miss == "warn":
        message = f"{miss.explain_miss()}\nThe default is used."
        warnings.warn(message, MissWarning, stacklevel=lookup.stacklevel)
    if not callable(on_miss):
        return miss
    handling, outer = _handling_miss.set(True), memo.set({})
    try:
        given = on_miss(lookup.task)
    finally:
        _handling_miss.reset(handling)
        memo.reset(outer)
    if given is None:
        return dataclasses.replace(miss, notes=(*miss.notes, "on_miss returned no schedule."))
    notes = (*miss.notes, "That was a miss, so on_miss was called.")
    answer = lookup.adopt(miss, given, _stores(sources))
    return dataclasses.replace(answer, missed=True, notes=notes)


def _stores(sources: Sequence[Source]) -> list[StoredSource]:
    return [source for source in sources if isinstance(source, StoredSource)]


@dataclasses.dataclass
class _ScheduleLookup:
    task: Task
    stacklevel = 4

    def own(self, source: Source, notes: list[str]) -> Resolution | None:
        return source.answer(self.task, notes)

    def shared_or_default(
        self, stores: Sequence[StoredSource], share: bool, notes: list[str]
    ) -> Resolution:
        task, nearest = self.task, None
        ranked = compete(task, stores, notes) if share else ()
        if ranked and (best := ranked[0]).record is not None:
            return Resolution("shared", task, best.schedule, best.record, best.source, ranked)
        if stores and (nearest := nearest_record(task, stores)) is None:
            notes.append("There is no other record to compare it with.")
        schedule = ranked[0].schedule if ranked else default_for(task)
        return Resolution("default", task, schedule, None, None, ranked, nearest, missed=True)

    def adopt(self, miss: Resolution, given: object, stores: Sequence[StoredSource]) -> Resolution:
        schedule = adopt(self.task, given, "what on_miss returned")
        if is_strict_here():
            require_strict(schedule, "on_miss")
        for store in stores:
            if (stored := self.own(store, [])) and stored.schedule.trace == schedule.trace:
                return stored
        return dataclasses.replace(miss, kind="manual", schedule=schedule, source="on_miss")


def default_for(task: Task) -> Schedule:
    return default_schedule(task.workload, task.target, strict=is_strict_here())


def _renamed(sizes: Sizes, task: Task) -> Sizes:
    """Equal workloads have their dimensions in one order, under any names."""
    return dict(zip(task.workload.dims, sizes.values(), strict=True))


def _under_its_name(task: Task) -> Workload:
    workload = task.workload
    if task.name == workload.name:
        return workload
    return Workload(workload.inputs, workload.outputs, task.name, spec=workload.spec)

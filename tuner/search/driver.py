"""Runs the searches of one call, and keeps one task's failure from stopping the others."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence

from registry.dispatch.relatives import RelativeCache
from registry.errors import RegistryError, TunebookError
from registry.schedule import Task
from registry.store import Registry
from registry.target import Target
from tuner.measure.fleet.fleet import Fleet
from tuner.search import budget
from tuner.search.interrupts import exit_on_sigterm
from tuner.search.resources import Resources
from tuner.search.result import Progress, Stop, TuneResult
from tuner.search.settings import Settings
from tuner.search.stored import is_spent, stored_result
from tuner.search.task_search import DESCENT_FROM, TaskSearch
from tuner.search.tasks import require_memory

_WARM_TASKS = 8  # How many keep their pools of candidates while others have their turn.
_MOST_FOR_FINALS = 0.3  # The largest share of the time that is kept for final races
_THREADS_FOR_EACH_MACHINE = 2  # It measures for one task while the driver proposes for the other.


class Driver:
    """Under `trials` alone, tasks go one after another. Under `seconds`, they take turns.

    With a fleet, each target has several threads that do so side by side. Only one runs at any
    moment, and others run only while it measures, so the state here needs no lock.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        db: Registry,
        settings: Settings,
        progress: Callable[[Progress], object] | None = None,
        started: float | None = None,
    ) -> None:
        """`seconds` counts from `started`, a value of `time.monotonic()`."""
        self._tasks, self._db, self._settings, self._progress = tasks, db, settings, progress
        self._results = [TuneResult(task) for task in tasks]
        self._resources_by_target: dict[Target, Resources] = {}
        self._open: OrderedDict[int, TaskSearch] = OrderedDict()
        self._held: set[int] = set()  # The tasks that some thread is working on.
        self._started = time.monotonic() if started is None else started
        self._end = None if settings.seconds is None else self._started + settings.seconds
        self._trials_made = 0
        self._trials_left = sum(map(self._owed, self._results))
        self._relatives = RelativeCache(db)

    def run(self) -> list[TuneResult]:
        with exit_on_sigterm(), contextlib.ExitStack() as self._cleanup:
            for number, task in enumerate(self._tasks):
                with self._isolated(number):
                    if is_spent(task, self._resources(task)):
                        self._results[number] = stored_result(task, self._resources(task), "trials")
                    elif self._settings.fleet is None:
                        # It fails now, rather than when its turn comes hours later.
                        require_memory(task)
            waiting = [n for n, result in enumerate(self._results) if result.stop is None]
            if self._settings.fleet is None:
                self._job(waiting, 1)()
            else:
                self._spread(waiting, self._settings.fleet)
        return self._results

    def _spread(self, waiting: list[int], fleet: Fleet) -> None:
        # Under a time limit, spare threads would take from the tasks that most deserve a machine.
        depth = _THREADS_FOR_EACH_MACHINE if self._end is None else 1
        jobs = []
        for target in self._resources_by_target:
            if numbers := [n for n in waiting if self._tasks[n].target == target]:
                threads = min(len(numbers), depth * len(fleet.of_kind(target)))
                jobs += [(target, self._job(numbers, threads))] * threads
        fleet.run(jobs)

    def _job(self, numbers: list[int], threads: int) -> Callable[[], None]:
        """The work of each of the threads that share these tasks."""
        if self._end is None:
            return functools.partial(self._one_by_one, deque(numbers))
        tasks = self._tasks
        waiting = sorted(numbers, key=lambda n: tasks[n].weight * tasks[n].workload.flops)
        return functools.partial(self._in_turns, set(numbers), waiting, threads, self._end)

    def _one_by_one(self, waiting: deque[int]) -> None:
        while waiting:
            number = waiting.popleft()
            while self._results[number].stop is None:
                self._round(number, None)

    def _in_turns(self, numbers: set[int], waiting: list[int], threads: int, end: float) -> None:
        seconds, number, spent = end - self._started, None, budget.Rounds([], [])
        share = seconds * threads / max(len(numbers), 1)
        while (free := self._free(numbers)) or waiting:
            finals = sum(x.final_seconds() for n, x in self._open.items() if n in numbers) / threads
            deadline = end - min(finals, _MOST_FOR_FINALS * seconds)
            if time.monotonic() >= deadline:
                break
            started = time.monotonic()
            opens = bool(waiting) and (
                not free or spent.may_open(len(waiting) / threads, deadline - started)
            )
            previous, number = number, waiting.pop() if opens else max(free, key=self._priority)
            if previous is not None and previous != number and previous in free:
                with self._isolated(previous):
                    self._open[previous].share()
            self._round(number, deadline, share)
            (spent.opening if opens else spent.searching).append(time.monotonic() - started)
        for number in sorted(free, key=self._priority, reverse=True):
            if number in self._open and number not in self._held:
                with self._isolated(number):
                    self._finish(number, "seconds")
        while waiting:
            task = self._tasks[number := waiting.pop()]
            with self._isolated(number):
                self._results[number] = stored_result(task, self._resources(task), "seconds")

    def _free(self, numbers: set[int]) -> list[int]:
        return [n for n in self._open if n in numbers and n not in self._held]

    def _priority(self, number: int) -> float:
        """A task with nothing that works comes first: it soon has a result, or fails for good."""
        search, weight = self._open[number], self._tasks[number].weight
        if not search.curve:
            return float("inf")
        return budget.expected_gain(search.curve, weight, search.headroom())

    def _round(self, number: int, deadline: float | None, share: float | None = None) -> None:
        task = self._tasks[number]
        with self._isolated(number):
            if number not in self._open:
                self._open[number] = TaskSearch(task, self._resources(task), share, self._relatives)
            search = self._turn_to(number)
            before = search.new_trials
            stop = search.round(deadline, finishing=self._is_late(search, deadline))
            self._trials_made += search.new_trials - before
            if not stop and self._settings.trials is None and budget.has_converged(search.curve):
                stop = "converged"
            if not stop and self._settings.trials is None and search.is_at_roofline():
                stop = "roofline"
            if stop:
                self._finish(number, stop)
            else:
                self._results[number] = search.result()

    def _turn_to(self, number: int) -> TaskSearch:
        self._open.move_to_end(number)
        resting = [search for n, search in self._open.items() if n not in self._held]
        if len(resting) >= _WARM_TASKS:
            resting[-_WARM_TASKS].free_memory()
        return self._open[number]

    def _is_late(self, search: TaskSearch, deadline: float | None) -> bool:
        if deadline is None:
            return False
        used = (time.monotonic() - self._started) / (deadline - self._started)
        return used >= DESCENT_FROM or budget.is_converging(search.curve)

    def _finish(self, number: int, stop: Stop) -> None:
        self._open[number].finish(self._end)
        self._results[number] = self._open.pop(number).result(stop)

    def _resources(self, task: Task) -> Resources:
        if task.target not in self._resources_by_target:
            resources = Resources(self._db, task.target, self._settings)
            self._resources_by_target[task.target] = resources
            self._cleanup.callback(resources.close)
        return self._resources_by_target[task.target]

    @contextlib.contextmanager
    def _isolated(self, number: int) -> Iterator[None]:
        """Work on one task, and then report on it. Without the registry, no task can go on."""
        before = self._results[number]
        self._held.add(number)
        try:
            yield
        except RegistryError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, TunebookError) else repr(error)
            search = self._open.pop(number, None)
            nothing = TuneResult(self._tasks[number], stop="failed", error=cause)
            self._results[number] = search.result("failed", cause) if search else nothing
        finally:
            self._held.discard(number)
        self._trials_left += self._owed(self._results[number]) - self._owed(before)
        if self._progress is not None and self._results[number] is not before:
            elapsed = time.monotonic() - self._started
            self._progress(
                Progress(self._results[number], self._results, elapsed, self._remaining(elapsed))
            )

    def _remaining(self, elapsed: float) -> float | None:
        trials, seconds = self._settings.trials, self._settings.seconds
        guesses = [] if seconds is None else [max(seconds - elapsed, 0)]
        if trials is not None and self._trials_made > 1:
            guesses.append(self._trials_left * elapsed / self._trials_made)
        return min(guesses, default=None)

    def _owed(self, result: TuneResult) -> int:
        return 0 if result.stop else max((self._settings.trials or 0) - result.trials, 0)

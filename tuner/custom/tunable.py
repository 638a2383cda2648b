"""`@tuner.tunable`: a function that takes its configuration from the open dispatch blocks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from registry.dispatch import context
from registry.dispatch.custom import Checker, ConfigLookup, target_name
from registry.dispatch.resolution import Config, CustomResolution, CustomTask
from registry.errors import ArgumentError, TuningError
from registry.store import Record, Registry
from registry.store.connection.database import Database
from registry.store.connection.location import Address
from registry.target import KINDS, Target
from registry.workload.custom import CustomWorkload, canonical, whole_numbers
from tuner.backends.protocol import Misbehaved
from tuner.custom import arrays, calls, values
from tuner.custom.dependencies import Dependencies, digest, source_digest
from tuner.custom.harness import Harness, UserKernel
from tuner.custom.search import CustomResult, Search
from tuner.custom.space import Given, Space
from tuner.measure.measurer import checked_number
from tuner.search.settings import Settings
from tuner.search.tune import TuningWarning, writable

DEFAULT_TRIALS = 64
_MOST_WARM = 4096


class _CallTask(NamedTuple):
    """A call's task, and the code and values that its version is a digest of."""

    task: CustomTask
    code: Dependencies


def tunable(
    space: Given,
    *,
    where: Callable[..., object] | None = None,
    reference: Callable[..., Any] | None = None,
    key: Callable[..., object] | None = None,
    version: object = None,
    name: str | None = None,
    tolerance: float | None = None,
) -> Callable[[Callable[..., Any]], Tunable]:
    """Decorate a function that takes its configuration as keyword arguments.

    `space` has each parameter's values, or lists whole configurations; the first is the default.
    `where` rules some out. `reference` and `key` take the function's other arguments: the one gives
    the right result, and the other what tells calls apart in place of their shapes, dtypes and
    scalars. `version` stands in for a digest of its own source. `tolerance` is relative to the
    largest result.
    """
    for label, given in (("where", where), ("reference", reference), ("key", key)):
        if given is not None and not callable(given):
            raise ArgumentError(f"{label}= takes a function, not {given!r}")
    checked = Space(space, where), reference, key, checked_number(tolerance, "tolerance", zero=True)

    def decorate(function: Callable[..., Any]) -> Tunable:
        own = source_digest(function) if version is None else str(version)
        return Tunable(function, name or function.__name__, own, *checked)

    return decorate


class Tunable:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        version: str,
        space: Space,
        reference: Callable[..., Any] | None,
        key: Callable[..., object] | None,
        tolerance: float | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name, self._version, self._space = function, name, version, space
        self._reference, self._key, self._tolerance = reference, key, tolerance
        self._signature = inspect.signature(function)
        self._default = self._configured(space.default)
        self._faults: dict[tuple[str, str, str], str | None] = {}
        self._assigned: set[str] = set()
        try:
            self._signature.bind_partial(**dict.fromkeys(space.names))
        except TypeError as error:
            raise ArgumentError(f"{name} does not take its space's parameters: {error}") from None

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (memo := context.memo.get()) is None:
            return self._default(*args, **keywords)
        known = memo.get(mark := self._mark(args, keywords))
        if known is None or known[0] != Database.writes or not known[1]():
            if keywords.keys() >= set(self._space.names):
                return self._configured({})(*args, **keywords)
            call = self._task_for(args, keywords, None)
            config = self._resolve(call, args, keywords, self._can_run(args, keywords)).config
            if len(memo) >= _MOST_WARM:
                memo.clear()
            known = Database.writes, call.code.are_unchanged, self._configured(config)
            memo[mark] = known
        return known[2](*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def resolve(
        self, /, *args: Any, target: Target | str | None = None, **keywords: Any
    ) -> CustomResolution:
        """What a call with these arguments would get here: its `kind`, `config` and `explain()`."""
        call = self._task_for(args, keywords, target)
        can_run = target is None and self._can_run(args, keywords)
        return self._resolve(call, args, keywords, can_run)

    def commit(
        self,
        db: Registry | Address,
        config: Config,
        /,
        *args: Any,
        target: Target | str | None = None,
        note: str | None = None,
        **keywords: Any,
    ) -> Record:
        """Store and pin a configuration for these arguments. It is not run."""
        space = self._space_for(args, keywords)
        own = space.find(config) if isinstance(config, Mapping) else None
        if own is None or len(own) != len(config):
            raise ArgumentError(f"{config!r} is not in the space of {self._name}")
        task = self._task_for(args, keywords, target).task
        with writable(db) as registry:
            return registry.configurations.commit(task.workload, task.target, own, None, note=note)

    def tune(
        self,
        db: Registry | Address,
        /,
        *args: Any,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
        target: Target | str | None = None,
        measure: Callable[[Config], float] | None = None,
        note: str | None = None,
        **keywords: Any,
    ) -> CustomResult:
        """Search for these arguments' fastest configuration, and store every trial.

        `trials` counts those that are stored; with no limit, there are 64. `measure` gives a
        configuration's seconds in place of running and checking it, for any `target`.
        """
        if measure is not None and not callable(measure):
            raise ArgumentError(f"measure= takes a function of a configuration, not {measure!r}")
        trials = DEFAULT_TRIALS if trials is None and seconds is None else trials
        settings = Settings(
            trials=trials, seconds=seconds, seed=seed, note=note, tolerance=self._tolerance
        )
        call, space = self._task_for(args, keywords, target), self._space_for(args, keywords)
        task = call.task
        if measure is None:
            self._require_runnable(task.target, args, keywords)

        def harness(default: Record | None) -> Harness:
            if self._reference is None and default and default.status != "ok":
                raise TuningError(
                    f"the default configuration of {self._name} failed ({default.error}), and the "
                    "others are checked against it: put another first, or give a reference="
                )
            return self._harness(call, space.default, args, keywords)

        has_reference = self._reference is not None
        with writable(db) as registry:
            result = Search(registry, task, space, measure, harness, settings, has_reference).run()
        if result.best is None:
            message = f"no configuration of {self._name} works: see `tunebook list --failures`"
            warnings.warn(message, TuningWarning, stacklevel=2)
        return result

    def _space_for(self, args: Any, keywords: Mapping[str, Any]) -> Space:
        return self._space

    def _configured(self, config: Config) -> Callable[..., Any]:
        return functools.partial(self._function, **config)

    def _timed(self, config: Config) -> Callable[..., Any]:
        return self._configured(config)

    def _sources(self) -> tuple[object, list[object], object]:
        """The function that the version is of, all that runs in a call, and the reference."""
        return self._function, [self._function], self._reference

    def _tune_a_miss(
        self, args: Any, keywords: Mapping[str, Any], db: Registry, **budget: Any
    ) -> CustomResult:
        return self.tune(db, *args, **budget, **keywords)

    def _mark(self, args: Any, keywords: Mapping[str, Any]) -> object:
        given = (*args, *keywords.values()) if keywords else args
        if self._key is not None:
            marks = [calls.mark(self._key_of(args, keywords)), *map(calls.placement, given)]
            marks += [calls.mark(keywords[name]) for name in keywords if name in self._space.names]
        else:
            marks = [
                (x.shape, x.dtype, x.strides)
                if type(x) is np.ndarray
                else calls.mark(x, self._assigned)
                for x in given
            ]
        return self, len(set(map(id, given))), *keywords, *marks

    def _resolve(
        self, call: _CallTask, args: Any, keywords: Mapping[str, Any], can_run: bool
    ) -> CustomResolution:
        task, own = call.task, self._without_config(keywords)
        space = self._space_for(args, keywords)
        given = {name: x for name, x in keywords.items() if name not in own}
        has_aliases = calls.has_aliases([*args, *own.values()])
        harness = functools.cache(lambda: self._harness(call, space.default | given, args, own))

        def fault(config: Config) -> str | None:
            key = task.workload.hash, task.target, canonical([config | given, has_aliases])
            if key not in self._faults:
                if len(self._faults) >= _MOST_WARM:
                    self._faults.clear()
                self._faults[key] = "it is being checked"  # The function may call itself.
                try:
                    found = _fault(harness, config | given)
                finally:
                    self._faults.pop(key, None)
                return self._faults.setdefault(key, found)
            return self._faults.get(key)

        tune = functools.partial(self._tune_a_miss, args, own)
        checker = Checker(fault, self._reference is not None, bool(given) or has_aliases)
        tuning = dataclasses.replace(task, tune=tune if can_run else None)
        return context.serve(ConfigLookup(tuning, space, checker if can_run else None))

    def _harness(
        self, call: _CallTask, default: Config, args: Any, keywords: Mapping[str, Any]
    ) -> Harness:
        facts = default, self._reference, self._tolerance, call.code.has_arrays
        return Harness(UserKernel(self._configured, self._timed, *facts), (args, keywords))

    def _task_for(
        self, args: Any, keywords: Mapping[str, Any], target: Target | str | None
    ) -> _CallTask:
        """Its version is `SOURCE+CODE-CHECK`: what else the code depends on, and what judges it."""
        own = self._without_config(keywords)
        versioned, running, reference = self._sources()
        if self._key is not None:
            key, given = calls.described(self._key_of(args, keywords)), [*args, *own.values()]
            objects, layout = [], calls.order
        else:
            try:
                bound = self._signature.bind_partial(*args, **own)
            except TypeError as error:
                raise ArgumentError(
                    f"{self._name} does not take these arguments: {error}"
                ) from None
            bound.apply_defaults()
            given = list((named := self._without_config(bound.arguments)).values())
            key, layout = calls.described(named), arrays.layout
            objects = [x for x in arrays.leaves(given) if values.is_record(x) or callable(x)]
        records = list(filter(values.is_record, objects))
        passed = [type(x) if values.is_record(x) else x for x in objects]
        code = Dependencies([*running, *passed], versioned)
        self._assigned |= code.assigned
        facts = (
            code.digest,
            [(n, x) for n, x in enumerate(map(layout, calls.arrays_in(given))) if x],
            [calls.described(calls.settings(x, code.assigned)) for x in records],
        )
        check = Dependencies([reference, self._tolerance], versioned).digest
        version = f"{self._version}+{digest(facts)[:10]}-{check[:6]}"
        workload = CustomWorkload.of(self._name, version, whole_numbers(key) if self._key else key)
        name = target_name(_device(given) if target is None else target)
        unqualified = CustomWorkload.of(self._name, self._version, key)
        return _CallTask(CustomTask(workload, name, unqualified=unqualified), code)

    def _key_of(self, args: Any, keywords: Mapping[str, Any]) -> object:
        assert self._key is not None
        return self._key(*args, **self._without_config(keywords)) if keywords else self._key(*args)

    def _without_config(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in keywords.items() if name not in self._space.names}

    def _can_run(self, args: Any, keywords: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **self._space.default | dict(keywords))
        except TypeError:
            return False
        return True

    def _require_runnable(self, target: str, args: Any, keywords: Mapping[str, Any]) -> None:
        try:
            self._signature.bind(*args, **keywords, **self._space.default)
        except TypeError as error:
            raise ArgumentError(
                f"tune needs arguments to call {self._name} with: {error}"
            ) from None
        if target.partition(" ")[0] in KINDS and not Target.parse(target).is_local:
            raise TuningError(f"'{target}' is not this machine: pass measure= to time it elsewhere")


def _fault(harness: Callable[[], Harness], config: Config) -> str | None:
    try:
        harness().check(config, may_echo=True)
    except (Misbehaved, TuningError) as error:
        return str(error)
    except Exception as error:
        return f"it fails with {error!r}"
    return None


def _device(arguments: list[Any]) -> str:
    return "cuda" if any(map(arrays.is_on_gpu, calls.arrays_in(arguments))) else "cpu"

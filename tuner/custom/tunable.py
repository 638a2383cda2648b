"""`@tuner.tunable`: a function that takes its configuration from the open dispatch blocks."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import secrets
import textwrap
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from registry.dispatch import context, custom
from registry.dispatch.custom import Answer, Config, CustomTask, target_name
from registry.errors import ArgumentError, TuningError
from registry.store import Check, Record, Registry
from registry.store.connection.database import Database
from registry.store.connection.location import Address
from registry.store.events import checked_note
from registry.target import Target
from registry.workload.custom import CustomWorkload, canonical, plain
from tuner.custom import arrays
from tuner.custom.harness import Harness
from tuner.custom.search import CustomResult, Search
from tuner.custom.space import Given, Space
from tuner.measure.measurer import checked_number
from tuner.search.tune import TuningWarning, checked_seed, checked_trials, writable

DEFAULT_TRIALS = 64
_MOST_WARM = 4096
_SCALARS = frozenset((int, float, bool, str, type(None)))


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
    scalars. `version` stands in for a digest of its source. `tolerance` is relative to the largest
    result.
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
        self._default = functools.partial(function, **space.default)
        try:
            self._signature.bind_partial(**dict.fromkeys(space.names))
        except TypeError as error:
            raise ArgumentError(f"{name} does not take its space's parameters: {error}") from None

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (memo := context.memo.get()) is None:
            return self._default(*args, **keywords)
        if self._key is not None:
            mark = (self, _mark(self._key_of(args, keywords)), *[x for x in map(_place, args) if x])
        elif keywords:
            mark = (self, *map(_mark, args), *keywords, *map(_mark, keywords.values()))
        else:
            mark = (
                self,
                *[(x.shape, x.dtype) if type(x) is np.ndarray else _mark(x) for x in args],
            )
        known = memo.get(mark)
        if known is None or known[0] != Database.writes:
            if keywords.keys() >= set(self._space.names):
                return self._function(*args, **keywords)
            config = self._resolve(args, keywords, None).config
            if len(memo) >= _MOST_WARM:
                memo.clear()
            known = memo[mark] = Database.writes, functools.partial(self._function, **config)
        return known[1](*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def resolve(self, /, *args: Any, target: Target | str | None = None, **keywords: Any) -> Answer:
        """What a call with these arguments would get here: its `kind`, `config` and `explain()`."""
        return self._resolve(args, keywords, target)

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
        task = self._task(args, keywords, target)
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
        trials = DEFAULT_TRIALS if trials is None and seconds is None else checked_trials(trials)
        task, space = self._task(args, keywords, target), self._space_for(args, keywords)
        if measure is None:
            self._require_runnable(task.target, args, keywords)

        def harness(default: Record | None) -> Harness:
            if self._reference is None and default and default.status != "ok":
                raise TuningError(
                    f"the default configuration of {self._name} failed ({default.error}), and the "
                    "others are checked against it: put another first, or give a reference="
                )
            call = args, keywords
            return Harness(self._function, self._reference, call, space.default, self._tolerance)

        seed = secrets.randbits(32) if seed is None else checked_seed(seed)
        facts = seed, checked_note(note), Check(self._tolerance, user_inputs=True)
        with writable(db) as registry:
            search = Search(registry, task, space, measure, harness, facts)
            result = search.run(trials, checked_number(seconds, "seconds"))
        if result.best is None:
            message = f"no configuration of {self._name} works: see `tunebook list --failures`"
            warnings.warn(message, TuningWarning, stacklevel=2)
        return result

    def _space_for(self, args: Any, keywords: Mapping[str, Any]) -> Space:
        return self._space

    def _resolve(self, args: Any, keywords: dict[str, Any], target: Target | str | None) -> Answer:
        task = self._task(args, keywords, target)
        own = self._without_config(keywords)
        tuning = CustomTask(
            task.workload, task.target, lambda db, **budget: self.tune(db, *args, **budget, **own)
        )
        return custom.resolve(tuning, self._space_for(args, keywords))

    def _task(
        self, args: Any, keywords: Mapping[str, Any], target: Target | str | None
    ) -> CustomTask:
        if self._key is not None:
            key = self._key_of(args, keywords)
        else:
            try:
                bound = self._signature.bind_partial(*args, **self._without_config(keywords))
            except TypeError as error:
                raise ArgumentError(
                    f"{self._name} does not take these arguments: {error}"
                ) from None
            bound.apply_defaults()
            key = self._without_config(bound.arguments)
        workload = CustomWorkload.of(self._name, self._version, described(key))
        return CustomTask(
            workload, target_name(_device(args, keywords) if target is None else target)
        )

    def _key_of(self, args: Any, keywords: Mapping[str, Any]) -> object:
        assert self._key is not None
        return self._key(*args, **self._without_config(keywords)) if keywords else self._key(*args)

    def _without_config(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in keywords.items() if name not in self._space.names}

    def _require_runnable(self, target: str, args: Any, keywords: Mapping[str, Any]) -> None:
        try:
            self._signature.bind(*args, **keywords, **self._space.default)
        except TypeError as error:
            raise ArgumentError(
                f"tune needs arguments to call {self._name} with: {error}"
            ) from None
        if target.partition(" ")[0] in ("cpu", "cuda") and not Target.parse(target).is_local:
            raise TuningError(f"'{target}' is not this machine: pass measure= to time it elsewhere")


def described(value: Any) -> Any:
    """An array by its dtype and shape, a scalar by its value, and anything else by its type."""
    if arrays.is_array(value):
        return [str(value.dtype).removeprefix("torch."), *map(int, value.shape)]
    if isinstance(value, Mapping):
        return {name: described(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    return plain(value)


def source_digest(function: Any) -> str:
    """Of what it says: its decorators, comments and layout do not count."""
    function = inspect.unwrap(getattr(function, "py_func", function))
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        tree.decorator_list = []
        return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
    if not hasattr(function, "__code__"):
        raise ArgumentError(f"{function!r} has no source to take a digest of: give it a version=")
    return hashlib.sha256(canonical(_compiled(function.__code__)).encode()).hexdigest()[:16]


def _compiled(code: Any) -> object:
    """For a function that was typed in, and so has no source."""
    if not isinstance(code, types.CodeType):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
    return [code.co_code.hex(), code.co_names, list(map(_compiled, code.co_consts))]


def _mark(value: Any) -> object:
    """As `described`, but quick, and only for this process."""
    if (kind := type(value)) in _SCALARS:
        return kind, value
    if kind is tuple or kind is list:
        return tuple(map(_mark, value))
    if kind is dict:
        return *value, *map(_mark, value.values())
    if arrays.is_array(value):
        return value.shape, value.dtype, _place(value)
    return canonical(described(value))


def _place(value: Any) -> object:
    """False or None, unless it may be on a GPU."""
    if (kind := type(value)) is np.ndarray or kind in _SCALARS:
        return None
    return getattr(value, "is_cuda", kind)


def _device(args: Any, keywords: Mapping[str, Any]) -> str:
    on_gpu = any(map(arrays.is_on_gpu, filter(arrays.is_array, arrays.leaves([args, keywords]))))
    return "cuda" if on_gpu else "cpu"

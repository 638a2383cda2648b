"""Runs a model that has external steps: our parts and the other runtime's, in turn."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from registry.errors import ArgumentError, FallbackWarning, ModelError
from registry.target import Target
from registry.workload import Tensor
from registry.workload.scalar.index import as_index
from tuner.backends.choice import backend_for
from tuner.build.arena import arguments_of
from tuner.build.build import build
from tuner.build.compiled import CompiledModel, ExternalResolution, LayerTime, require_runs
from tuner.build.served import ServedPlan
from tuner.graph.model import LayerKey, Model
from tuner.graph.split import SplitModel, Steps
from tuner.graph.tensors import as_weight, storage
from tuner.kernel.selection import Selection
from tuner.runtime.program import Argument, sized_shape
from tuner.serving.blueprint import bound
from tuner.serving.entry import for_user
from tuner.serving.external import SIZE_OF
from tuner.serving.inputs import checked_inputs, checked_outputs, named_sizes, read_sizes
from tuner.serving.session import Session
from tuner.serving.state import Phase

_Values = dict[str, Any]
_Sizes = dict[str, int]
_MOST_SKIPS = 64
# If the runtime alone is faster at that call, it takes all inputs up to so many times as large.
_CONTEST_AT, _LIGHT_TIMES, _LIGHT_SECONDS = 16, 4, 0.02


class _UnforeseenError(Exception):
    """A result of the runtime is not as the kernels after it were made to expect."""


class AlternatingModel:
    """As a `CompiledModel`. At sizes that its kernels do not take, the runtime runs all of it."""

    def __init__(self, model: SplitModel, target: Target, plan: Callable[[], ServedPlan]) -> None:
        self.model, self._backend, self._plan = model, backend_for(target), plan
        self._inputs = {x.name: x for x in arguments_of(model.graph.inputs)}
        self._sized, self.target = arguments_of(model.inputs), target
        untyped = (Argument(name, (), "undefined") for name in model.passed)
        self.arguments = tuple(self._inputs.values()), (*arguments_of(model.outputs), *untyped)
        self._failures, self._skips, self._warned = 0, 0, False
        self._calls, self._light = itertools.count(), -1
        known: dict[LayerKey, Selection] = {}
        self._parts: list[_Ours | _Theirs] = [
            _Theirs(part, model) if isinstance(part, Steps) else _Ours(part, target, known)
            for part in model.parts
        ]
        self._outputs = {name: _Read.of(x, model) for name, x in model.wiring.outputs.items()}
        self._outputs |= {name: _Read(value, None) for name, value in model.passed.items()}
        last = {name: n for n, part in enumerate(self._parts) for name in part.reads}
        last |= dict.fromkeys((read.name for read in self._outputs.values()), -1)
        self._spent = [[x for x, at in last.items() if at == n] for n in range(len(self._parts))]

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        operands = checked_inputs(self._inputs, inputs, self._backend)
        results = self._results(for_user(operands))
        if out is not None:
            arrays = {name: x for name, x in results.items() if isinstance(x, np.ndarray)}
            arguments = [Argument(name, x.shape, x.dtype.name) for name, x in arrays.items()]
            for name, view in checked_outputs(arguments, out, operands, self._backend).items():
                np.asarray(view)[...], results[name] = results[name], out[name]
        return results

    @property
    def plan(self) -> ServedPlan:
        return self._plan()

    def sizes_for(self, inputs: Mapping[str, object]) -> dict[str, int]:
        """Of every dimension, those that come from data included."""
        return self._observed(inputs, lambda *_: None)

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time, and that of each run of external steps."""
        require_runs(runs)
        rows: list[LayerTime] = []
        self._observed(inputs, lambda part, *state: rows.extend(part.profile(*state, runs)))
        return rows

    def session(
        self, state: Mapping[str, str] | None = None, *, dims: Mapping[str, int] | None = None
    ) -> Session:
        outputs: dict[str, Argument | None] = dict.fromkeys(self.model.passed)
        outputs |= {x.name: x for x in arguments_of(self.model.outputs)}
        phase = Phase(
            lambda x, out: self(x, out=out),
            {x.name: x for x in self._sized},
            outputs,
            None,
            self.model.graph.initial,
        )
        return Session(self._backend, phase, None, state, dims)

    def save(self, path: str | os.PathLike[str], **options: object) -> NoReturn:
        steps = ", ".join(dict.fromkeys(step.operator for step in self.model.external_steps))
        raise ModelError(
            f"this model cannot be saved, since {self.model.runtime.name} runs some of it: {steps}"
        )

    def __repr__(self) -> str:
        return f"<Compiled{repr(self.model)[1:]}"

    __reduce__ = CompiledModel.__reduce__

    def _results(self, given: _Values) -> _Values:
        """After each failure in a row, twice as many calls go straight to the runtime."""
        if next(self._calls) == _CONTEST_AT and self.model.runtime.may_take_all:
            with contextlib.suppress(ArgumentError, ModelError, _UnforeseenError):
                self._light = _LIGHT_TIMES * _elements(given) if self._is_light(given) else -1
        if self._light >= 0 and _elements(given) <= self._light:
            return self._whole(given)
        if self._skips > 0:
            self._skips -= 1
            return self._whole(given)
        try:
            results, self._failures = self._run(given)[0], 0
        except (ArgumentError, _UnforeseenError) as error:
            results = self._whole(given)
            self._skips, self._failures = (
                min(2**self._failures - 1, _MOST_SKIPS),
                self._failures + 1,
            )
            if not self._warned:
                self._warned, runtime = True, self.model.runtime.name
                message = f"{runtime} runs all of a call to {self.model.name}, since {error}"
                warnings.warn(message, FallbackWarning, stacklevel=3)
        return results

    def _is_light(self, given: _Values) -> bool:
        """Whether waking two pools of threads in turn costs more than our kernels gain."""

        def seconds(call: Callable[[_Values], object]) -> float:
            return statistics.median(timeit.repeat(lambda: call(given), number=1, repeat=9))

        if timeit.timeit(lambda: self._run(given), number=1) > _LIGHT_SECONDS:
            return False
        return seconds(self._run) > 1.05 * seconds(self._whole)

    def _observed(self, inputs: Mapping[str, object], observe: Callable[..., None]) -> _Sizes:
        try:
            given = for_user(checked_inputs(self._inputs, inputs, self._backend))
            return self._run(given, observe)[1]
        except _UnforeseenError as error:
            raise ArgumentError(
                f"{self.model.runtime.name} runs all of this call: {error}"
            ) from None

    def _run(
        self, given: _Values, observe: Callable[..., None] | None = None
    ) -> tuple[_Values, _Sizes]:
        values, shapes = dict(given), tuple([tuple(x.shape) for x in given.values()])
        sizes = named_sizes(self._sized, shapes)
        if tuple([sized_shape(x.shape, sizes) for x in self._sized]) != shapes:
            raise _UnforeseenError("its inputs have other shapes than usual")
        for part, spent in zip(self._parts, self._spent, strict=True):
            if observe:
                observe(part, values, sizes)
            values |= part.run(values, sizes)
            for name in spent:
                values.pop(name, None)
        wiring = self.model.wiring
        if not all(need.holds({**wiring.sizes, **sizes}) for need in wiring.requirements):
            raise _UnforeseenError("its sizes are other than usual")
        return {name: read.take(values, sizes) for name, read in self._outputs.items()}, sizes

    def _whole(self, given: _Values) -> _Values:
        shapes = tuple(tuple(x.shape) for x in given.values())
        declared, runtime = list(self._inputs.values()), self.model.runtime
        # A decoder's first step gets an empty cache, under the name of the encoder's length.
        sizes = (read_sizes if runtime.enforces_dims else named_sizes)(declared, shapes)
        if any(sizes.get(name) != size for name, size in self.model.graph.fixed.items()):
            read_sizes(self._sized, shapes)  # It finds the words for what is wrong.
        try:
            results = runtime.whole(given)
            return {name: results[name] for name in self._outputs}
        except ArgumentError:
            read_sizes(declared, shapes)
            raise


class _Read(NamedTuple):
    """A value by its name, in the shape and the type that its reader sees."""

    name: str
    shape: tuple[Any, ...] | None
    dtype: str | None = None

    @staticmethod
    def of(x: Tensor, model: SplitModel) -> _Read:
        shape = tuple(bound(size, model.wiring.sizes) for size in x.shape)
        dtype = None if x.dtype == storage(x).dtype else x.dtype
        return _Read(model.names[storage(x)], None if x.shape == storage(x).shape else shape, dtype)

    def take(self, values: _Values, sizes: _Sizes) -> Any:
        value = values[self.name] if self.dtype is None else values[self.name].view(self.dtype)
        return value if self.shape is None else value.reshape(sized_shape(self.shape, sizes))


class _Ours:
    def __init__(self, part: Model, target: Target, known: dict[LayerKey, Selection]) -> None:
        own = {x.key: known[x.key] for x in part.layers if x.key in known}
        self._compiled = build(part, target, own)
        known |= self._compiled.selections
        self._told = {x: x.removeprefix(SIZE_OF) for x in part.inputs if x.startswith(SIZE_OF)}
        self.reads = [name for name in part.inputs if name not in self._told]

    def run(self, values: _Values, sizes: _Sizes) -> Mapping[str, Any]:
        return self._compiled(self._inputs(values, sizes))

    def profile(self, values: _Values, sizes: _Sizes, runs: int) -> list[LayerTime]:
        return self._compiled.profile(self._inputs(values, sizes), runs=runs)

    def _inputs(self, values: _Values, sizes: _Sizes) -> _Values:
        told = {name: np.empty((0, sizes[own]), bool) for name, own in self._told.items()}
        return {name: values[name] for name in self.reads} | told


class _Theirs:
    def __init__(self, part: Steps, model: SplitModel) -> None:
        self._steps, self._runtime, fixed = part.steps, model.runtime.name, model.wiring.sizes
        writes = {name: x for step in part.steps for name, x in step.writes.items()}
        reads = {name: x for s in part.steps for name, x in s.reads.items() if name not in writes}
        self._feeds: dict[str, Callable[[_Values, _Sizes], Any]] = {}
        constants, self.reads = {}, list[str]()
        for name, x in reads.items():
            if isinstance(x, np.ndarray) and x.dtype == object:
                self._feeds[name] = functools.partial(
                    _sizes, tuple(bound(n, fixed) for n in x.flat), x.shape
                )
            elif isinstance(x, np.ndarray) or (x is not None and x.constant):
                constants[name] = x if isinstance(x, np.ndarray) else as_weight(x).read()
            else:
                self._feeds[name] = (_Read(name, None) if x is None else _Read.of(x, model)).take
                self.reads.append(name if x is None else model.names[storage(x)])
        self._runner = model.runtime.runner(part.steps, constants, part.results)
        typed = ((name, x) for name in part.results if (x := writes[name]) is not None)
        self._shapes = {name: tuple(bound(n, fixed) for n in x.shape) for name, x in typed}
        self._axes = [
            (var.name, name, axis)
            for name, shape in self._shapes.items()
            for axis, size in enumerate(shape)
            if (var := as_index(size).var)
        ]

    def run(self, values: _Values, sizes: _Sizes) -> Mapping[str, Any]:
        """`sizes` gains the dimensions that its results tell."""
        results = self._runner({name: feed(values, sizes) for name, feed in self._feeds.items()})
        for dimension, name, axis in self._axes:
            if axis < len(shape := results[name].shape):
                sizes.setdefault(dimension, shape[axis])
        for name, shape in self._shapes.items():
            given = tuple(results[name].shape)
            if len(given) != len(shape) or given != sized_shape(shape, sizes):
                raise _UnforeseenError(f"{name!r} has the shape {list(given)}, not {list(shape)}")
        return results

    def profile(self, values: _Values, sizes: _Sizes, runs: int) -> list[LayerTime]:
        samples = []
        for _ in range(runs):
            start = time.perf_counter()
            self.run(values, dict(sizes))
            samples.append(time.perf_counter() - start)
        reasons = dict.fromkeys(f"{step.operator}: {step.reason}" for step in self._steps)
        more = f" and {len(self._steps) - 1} more" * (len(self._steps) > 1)
        resolution = ExternalResolution(self._runtime, tuple(reasons))
        return [LayerTime(self._steps[0].name + more, statistics.median(samples), resolution)]


def _sizes(flat: tuple[Any, ...], shape: tuple[int, ...], _: _Values, sizes: _Sizes) -> Any:
    return np.array(sized_shape(flat, sizes), np.int64).reshape(shape)


def _elements(values: _Values) -> int:
    return sum(math.prod(x.shape) for x in values.values())

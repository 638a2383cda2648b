"""Scans: states that a step takes to their next values, over and over.

A *state* is a stage whose body is `state(first value)`. The step is made of ordinary stages: those
that depend on a state. A *result* has the reducer `scan`, and one reduction axis for the steps. Its
body lists whole tensors: the state whose last value it is, the counter of the steps, every state,
and then what each becomes. Results that list the same come from one run of the steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from registry.errors import WorkloadError
from registry.workload.scalar.expr import Op, load, op
from registry.workload.scalar.index import Extent, Var, as_index
from registry.workload.scalar.value import Operand, Value, as_value, cast, convert, select
from registry.workload.tensor import Tensor, copy_of, define, make_stage
from registry.workload.updates import define_update
from registry.workload.validate import valid_extent, valid_name

Step: TypeAlias = Callable[..., Sequence[Tensor]]

MAX_STATES = 32


class Scan(NamedTuple):
    """`counter` is a state too, which goes from 0 up without a stage to compute it."""

    length: Extent
    counter: Tensor
    states: tuple[Tensor, ...]
    nexts: tuple[Tensor, ...]

    @staticmethod
    def of(result: Tensor) -> Scan:
        _, counter, *rest = result.listed
        half = len(rest) // 2
        return Scan(result.extents[0], counter, tuple(rest[:half]), tuple(rest[half:]))


def scans_by_state(stages: Sequence[Tensor]) -> dict[Tensor, Scan]:
    """Of stages that are listed producers first. A scan comes before those around it."""
    found: dict[Tensor, Scan] = {}
    results = [stage for stage in stages if stage.reducer == "scan"]
    if len({x.listed[0] for x in results}) < len(results):
        raise WorkloadError("a state of a scan has two results")
    for scan in map(Scan.of, results):
        for state in (scan.counter, *scan.states):
            if found.setdefault(state, scan) != scan:
                raise WorkloadError(f"'{state!r}' is a state of two scans")
    return found


def fold(
    length: Extent, step: Step, first: Sequence[Tensor], reverse: bool, name: str
) -> list[Tensor]:
    """The states after the last step."""
    valid_name(name, "a scan")
    if not first:
        raise WorkloadError(f"scan '{name}' needs at least one state")
    length = valid_extent(length)
    if not all(isinstance(x, Tensor) for x in first):
        raise WorkloadError(f"the states of scan '{name}' start as tensors; use te.compute")
    counter = make_stage("step", (), op("state", as_index(0)))
    states = [_state(x, f"{name}_state") for x in first]
    taken = Value(load(counter, ()), weak=True)
    given = step(as_value(length - 1) - taken if reverse else taken, *states)
    _check_nexts(name, states, given)
    # States that change places must not overwrite each other.
    nexts = [copy_of(x, f"{name}_next") if x in states else x for x in given]
    steps = Var("t", length, "reduce")
    return [scan_stage(name, steps, [state, counter, *states, *nexts]) for state in states]


def stacked(
    length: Extent, step: Step, first: Sequence[Tensor], reverse: bool, name: str
) -> list[Tensor]:
    """Each state's value after every step, along a new first axis."""

    def recording(t: Value, *states: Tensor) -> list[Tensor]:
        nexts, records = step(t, *states[: len(first)]), states[len(first) :]
        _check_nexts(name, states[: len(first)], nexts)
        return [*nexts, *(record(t, *pair) for pair in zip(records, nexts, strict=True))]

    def record(t: Value, past: Tensor, x: Tensor) -> Tensor:
        return define_update(past, x.shape, lambda *at: ((t, *at), x[at]), "set", f"{name}_record")

    empty = [zeros((length, *x.shape), x.dtype) for x in first if isinstance(x, Tensor)]
    return fold(length, recording, [*first, *empty], reverse, name)[len(first) :]


def reduced(
    shape: Sequence[Extent],
    length: Extent,
    terms: Callable[..., Sequence[Operand]],
    combine: Callable[..., Sequence[Operand]],
    identity: Sequence[Operand],
    lanes: int,
    name: str,
) -> list[Tensor]:
    """Each of `lanes` totals takes every so many terms, so that a step fills vectors. They start
    with the terms that no whole step has, and are joined in the end."""
    whole = length // lanes
    start = as_value(whole * lanes)

    def leftover(n: int) -> Tensor:
        def element(*at: Value) -> Value:
            term = as_value(_parts(name, terms(*at[:-1], start + at[-1]), len(identity))[n])
            dtype = "float32" if term.weak and term.dtype == "float64" else term.dtype
            pair = (Value(convert(as_value(x), dtype)) for x in (term, identity[n]))
            return select(start + at[-1] < length, *pair)

        return define((*shape, lanes), element, f"{name}_start")

    def taking_in(term: Callable[[Value, Sequence[Value]], Sequence[Operand]]) -> Step:
        def component(t: Value, totals: Sequence[Tensor], n: int) -> Tensor:
            def element(*at: Value) -> Value:
                pairs = zip(term(t, at), totals, strict=True)
                new = tuple(Value(convert(as_value(x), total.dtype)) for x, total in pairs)
                both = _parts(name, combine(tuple(x[at] for x in totals), new), len(totals))
                return Value(convert(as_value(both[n]), totals[n].dtype))

            return define(totals[n].shape, element, f"{name}_next")

        return lambda t, *totals: [component(t, totals, n) for n in range(len(totals))]

    by_lanes = taking_in(lambda t, at: terms(*at[:-1], t * lanes + at[-1]))
    parts = fold(whole, by_lanes, [*map(leftover, range(len(identity)))], False, f"{name}_lanes")
    across = taking_in(lambda t, at: [x[*at, t + 1] for x in parts])
    return fold(lanes - 1, across, [_first_lane(x, f"{name}_start") for x in parts], False, name)


def zeros(shape: Sequence[Extent], dtype: str) -> Tensor:
    return define(shape, lambda *_: Value(cast(as_index(0), dtype)), "zeros")


def scan_stage(name: str, steps: Var, listed: Sequence[Tensor]) -> Tensor:
    """A result. Checked, whether it comes from Python or from JSON."""
    states, nexts = listed[2 : 1 + len(listed) // 2], listed[1 + len(listed) // 2 :]
    if not 1 <= len(states) <= MAX_STATES:
        raise WorkloadError(f"scan '{name}' must have 1 to {MAX_STATES} states")
    final, counter = listed[:2]
    own = {counter, *states}
    is_counter = isinstance(counter.body, Op) and counter.body.args == (as_index(0),)
    is_listed = final in states and len(own) > len(states) and own.isdisjoint(nexts)
    if not (is_counter and not counter.shape and is_listed and all(x.is_state for x in own)):
        raise WorkloadError(f"scan '{name}' does not list its counter, states and next values")
    _check_nexts(name, states, nexts)
    if any(x.states & own != {x} for x in own):
        raise WorkloadError(f"a state of scan '{name}' starts from another of its states")
    return make_stage(name, (), op("scan", *(load(x, ()) for x in listed)), "scan", (steps,))


def _check_nexts(name: str, states: Sequence[Tensor], nexts: Sequence[Tensor]) -> None:
    if len(nexts) != len(states) or not all(isinstance(x, Tensor) for x in nexts):
        raise WorkloadError(f"the step of scan '{name}' must give a tensor for each state")
    for state, new in zip(states, nexts, strict=True):
        if (state.shape, state.dtype) != (new.shape, new.dtype):
            raise WorkloadError(
                f"the step of scan '{name}' makes {new.type_text} of a state of {state.type_text}"
            )


def _parts(name: str, given: object, count: int) -> Sequence[Operand]:
    if not isinstance(given, tuple | list) or len(given) != count:
        raise WorkloadError(f"the functions of '{name}' must give {count} values, as its identity")
    return given


def _first_lane(x: Tensor, name: str) -> Tensor:
    return define(x.shape[:-1], lambda *at: x[*at, 0], name)


def _state(first: Tensor, name: str) -> Tensor:
    copy = copy_of(first, name)
    assert copy.body is not None
    return make_stage(name, copy.axes, op("state", copy.body))

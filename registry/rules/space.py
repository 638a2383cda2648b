"""Runs the rules: with preferred choices, random ones, or those of an earlier schedule."""

from __future__ import annotations

import bisect
import contextlib
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from registry.errors import ScheduleError, WorkloadError
from registry.rules import gpu
from registry.rules.common.absorb import absorb_constants
from registry.rules.common.chooser import Chooser, Rule, biased_choice
from registry.rules.common.dot_products import absorb_blocks
from registry.rules.common.inline import inline
from registry.rules.common.memo import apply_once
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.stride_phases import stride_phases
from registry.rules.common.traits import traits
from registry.rules.common.winograd import integer_winograd, winograd
from registry.rules.cpu.cache_blocks import cache_blocks
from registry.rules.cpu.cache_read import cache_read
from registry.rules.cpu.coalesce import coalesce
from registry.rules.cpu.compute_location import compute_location
from registry.rules.cpu.matrix_tiles import matrix_tiles
from registry.rules.cpu.one_pass import one_pass
from registry.rules.cpu.pack import pack
from registry.rules.cpu.prefetch import prefetch
from registry.rules.cpu.recurrence import recurrence
from registry.rules.cpu.register_tile import register_tile
from registry.rules.cpu.rfactor import rfactor
from registry.rules.cpu.skip_padding import skip_padding
from registry.rules.cpu.split_groups import split_groups
from registry.rules.cpu.stream_blocks import stream_blocks
from registry.rules.cpu.tensorize import tensorize, widen
from registry.rules.cpu.threads import thread_count
from registry.rules.cpu.updates import updates
from registry.schedule import Schedule, Stage, replay
from registry.schedule.launch import check_launches
from registry.target import Target
from registry.workload import Workload

# Each rule visits every stage before the next rule starts.
_BUILT_IN = (
    absorb_constants,
    stride_phases,
    winograd,
    integer_winograd,
    skip_padding,
    one_pass,
    gpu.one_pass,
    tensorize,
    gpu.dot_products,
    absorb_blocks,
    widen,
    rfactor,
    inline,
    updates,
    recurrence,
    compute_location,
    split_groups,
    coalesce,
    matrix_tiles,
    register_tile,
    stream_blocks,
    cache_blocks,
    pack,
    cache_read,
    prefetch,
    thread_count,
    gpu.recompute,
    gpu.split_reduction,
    gpu.tensor_cores,
    gpu.read_in_place,
    gpu.matrix_vector,
    gpu.fuse_rows,
    gpu.cross_thread,
    gpu.multi_level_tiling,
    gpu.cache_reads,
    gpu.transpose,
    gpu.auto_bind,
)


@functools.cache
def _built_in(kind: str) -> tuple[Rule, ...]:
    return tuple(rule for rule in _BUILT_IN if traits(rule).kind in (None, kind))


RULES, GPU_RULES = _built_in("cpu"), _built_in("cuda")

Rules = Sequence[Rule] | None


def default_schedule(
    workload: Workload, target: Target | str = "cpu", *, strict: bool = False
) -> Schedule:
    """If it is `strict`, it changes nothing but the order of sums."""
    return derive(workload, target, {}, strict_rules(Target.parse(target)) if strict else None)


def strict_rules(target: Target, rules: Rules = None) -> Sequence[Rule]:
    return [rule for rule in rules_for(target, rules) if not traits(rule).changes_rounding]


def derive(
    workload: Workload, target: Target | str, decisions: Mapping[str, Any], rules: Rules = None
) -> Schedule:
    """The schedule with these decisions. One that is not on offer takes the nearest that is."""
    return _build(workload, target, Chooser(decisions), rules)


def sample(
    workload: Workload, target: Target | str, rng: random.Random, rules: Rules = None
) -> Schedule:
    return _build(workload, target, Chooser({}, rng), rules)


def mutate(schedule: Schedule, rng: random.Random, rules: Rules = None) -> Schedule | None:
    """The schedule with one decision changed, or None if the rules offer no choice."""
    workload, target = schedule.workload, schedule.target
    parent = schedule if schedule.choices else derive(workload, target, schedule.decisions, rules)
    if not parent.choices:
        return None
    name = rng.choice(list(parent.choices))
    others = tuple(option for option in parent.choices[name] if option != parent.decisions[name])
    return derive(workload, target, {**parent.decisions, name: biased_choice(others, rng)}, rules)


def complete(schedule: Schedule) -> Schedule:
    """A copy in which the stages that were left alone have their strict default schedules."""
    completed = _complete(schedule, Chooser({}), strict_rules(schedule.target))
    if schedule.steps.trace:
        completed.decisions, completed.choices = dict(schedule.decisions), schedule.choices
    return completed


def _build(workload: Workload, target: Target | str, chooser: Chooser, rules: Rules) -> Schedule:
    return _complete(Schedule(workload, target), chooser, rules)


def _complete(schedule: Schedule, chooser: Chooser, rules: Rules) -> Schedule:
    """The rules need numbers, so a dynamic workload gets the steps made for a typical size."""
    workload, target = schedule.workload, schedule.target
    if not workload.dims:
        return _run(schedule.copy(), chooser, rules)
    every = rules_for(target, rules)
    plain = [rule for rule in every if not traits(rule).needs_fixed_sizes]
    # A GPU cannot hold a dynamic row in shared memory.
    plainest = [rule for rule in plain if not target.is_gpu or traits(rule).essential]
    # The larger the size, the fewer of its loops are short enough for the rules to unroll.
    attempts = (64, every), (64, plain), (1024, plain), (1 << 14, plain), (1024, plainest)
    for size, allowed in attempts:
        with contextlib.suppress(ScheduleError, WorkloadError):
            typical = workload.bind(**dict.fromkeys(workload.dims, size))
            made = _run(replay(typical, target, schedule.steps.trace), chooser, allowed)
            completed = for_every_size(workload, made)
            completed.choices = made.choices
            return completed
    return schedule.copy()


def for_every_size(workload: Workload, made: Schedule) -> Schedule:
    """The steps that were made for one size of a dynamic workload, if they hold for all. On a
    CPU, a loop whose extent is fixed only at that size is not unrolled."""
    trace = list(made.steps.trace)

    def fails(count: int) -> bool:
        try:
            replay(workload, made.target, trace[: count + 1])
        except ScheduleError:
            return True
        return False

    while True:
        try:
            schedule = replay(workload, made.target, trace, made.decisions)
            break
        except ScheduleError:
            step = trace.pop(bisect.bisect_left(range(len(trace) - 1), True, key=fails))
            if step["op"] != "unroll" or made.target.is_gpu:
                raise
    if made.target.is_gpu:
        check_launches(schedule.plan, made.target.limits)
    return schedule


def _run(schedule: Schedule, chooser: Chooser, rules: Rules) -> Schedule:
    taken = {stage.handle for stage in schedule.stages if not is_unscheduled(stage)}
    rules = rules_for(schedule.target, rules)
    if not schedule.target.is_gpu and len(taken) == len(schedule.plan.loops):
        return schedule
    for rule in rules:
        declared = traits(rule)
        keys = [k for k in schedule.plan.flow.stages if k not in taken or declared.visits_scheduled]
        for key in keys if declared.producers_first else reversed(keys):
            _apply(rule, Stage(schedule.steps, key), chooser)
    schedule.decisions, schedule.choices = chooser.decisions, chooser.choices
    if schedule.target.is_gpu:
        check_launches(schedule.plan, schedule.target.limits)
    return schedule


def shapes_layout(decision: str) -> bool:
    """Whether the decision of this name, such as `s0.vectors`, shapes a packed constant."""
    name = decision.rpartition(".")[2]
    return any(name in traits(rule).layout_decisions for rule in _BUILT_IN)


def rules_for(target: Target, rules: Rules = None) -> Sequence[Rule]:
    """Built-in rules for another kind of target stand for this kind's: on a GPU, `(mine, *RULES)`
    is the caller's own and then the GPU's. A common rule that was left out stays out."""
    usual = _built_in(target.kind)
    if rules is None:
        return usual
    if not any(rule in _BUILT_IN and rule not in usual for rule in rules):
        return rules
    own = [rule for rule in rules if rule not in _BUILT_IN]
    return (*own, *(rule for rule in usual if rule in rules or traits(rule).kind))


def _apply(rule: Rule, stage: Stage, chooser: Chooser) -> None:
    """A rule whose steps turn out illegal for this stage leaves it as it was."""
    definition, steps = stage.definition, stage.steps
    if not definition.live or not all(type(e) is int and e for e in definition.tensor.extents):
        return
    if definition.sweep and not traits(rule).visits_sweeps:
        return
    if definition.is_update and not traits(rule).visits_updates:
        return
    # What depends only on constants runs once, so the search has nothing to gain there.
    once = definition.writes.constant and not steps.plan.flow.is_output(definition)
    chooser.scope = None if once else stage.handle
    before = steps.mark()

    def attempt() -> None:
        try:
            rule(stage, chooser)
        except ScheduleError:
            steps.undo(before)

    if rule in _BUILT_IN:  # A user's rule may depend on more than the plan and the answers.
        apply_once(rule, stage, chooser, attempt)
    else:
        attempt()

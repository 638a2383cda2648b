"""Any GPU schedule compiles for sm_90, and matches the reference in both orders of its threads."""

import contextlib
import random

import pytest

from registry import Schedule, ScheduleError
from registry.rules import complete, sample
from registry.schedule import replay
from registry.schedule.launch import check_launches
from registry.schedule.loops import BLOCK_AXES, THREAD_AXES
from tests.tuner.backends.cuda.proof import TARGET, prove, require_compilers
from tests.tuner.random_cases import _PLACING, _RESHAPING, random_workload


@pytest.fixture(autouse=True)
def _compilers():
    require_compilers()


def _bind(stage, rng):
    stage.bind(rng.choice(stage.loops), rng.choice((*BLOCK_AXES, *THREAD_AXES, "threadIdx.x")))


def _share_and_prefetch(stage, rng):
    slot, loop = rng.randrange(len(stage.operands) or 1), rng.choice(stage.loops)
    rng.choice((stage.cache_read, stage.pack))(stage.operands[slot], loop)
    stage.prefetch(stage.operands[slot], loop, 1)


def random_gpu_steps(workload, rng):
    """Whatever the primitives accept and the device has room for, however unwise."""
    schedule = Schedule(workload, TARGET)
    for moves, most in ((_RESHAPING, 10), ((*_PLACING, *[_bind] * 10, _share_and_prefetch), 20)):
        for _ in range(rng.randrange(most)):
            trial = schedule.copy()
            live = [stage for stage in trial.stages if not stage.inlined and stage.loops]
            with contextlib.suppress(ScheduleError, IndexError):
                stage = rng.choice([*live, *[s for s in live if s == trial.anchor] * 2])
                rng.choice(moves)(stage, rng)
                check_launches(trial.plan, TARGET.limits)
                schedule = trial
    return schedule


def check(schedule, seed):
    prove(schedule, seed, bind_constants=seed % 4 > 0)
    assert str(replay(schedule.workload, TARGET, schedule.trace)) == str(schedule)
    namespace = {}
    exec(schedule.to_python(), namespace)
    assert namespace["sch"].trace == schedule.trace


def check_sampled(seed):
    rng = random.Random(seed)
    check(sample(random_workload(rng), TARGET, rng), seed)


def check_by_hand(seed):
    rng = random.Random(-seed)
    schedule = random_gpu_steps(random_workload(rng), rng)
    check(rng.choice((schedule, complete(schedule))), seed)


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.sampled
def test_sampled_schedules_match_the_reference(seed):
    check_sampled(seed)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled
def test_random_steps_match_the_reference(seed):
    check_by_hand(seed)

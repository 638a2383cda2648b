"""How the rules divide work among many threads."""

from registry import Workload
from registry.analysis.summarize import summarize
from registry.rules.space import default_schedule, derive
from registry.schedule import replay
from tuner.backends.cpu.codegen import generate

MANY = "cpu -mcpu=haswell -threads=64"


def busy(schedule):
    stages = summarize(schedule.plan, schedule.target)
    return [x.parallelism.busy for x in stages if not x.constant]


def test_a_small_nest_gets_some_threads_and_a_larger_size_of_it_more():
    small = default_schedule(Workload.parse("exp(f32[64,256])"), MANY)
    threads = small.decisions["s0.threads"]
    assert 1 < threads < 64 and busy(small) == [threads]
    assert f", i64 {threads})" in generate(small).source
    assert busy(derive(small.workload, MANY, {"s0.threads": 2})) == [2]
    large = replay(Workload.parse("exp(f32[4096,256])"), MANY, small.trace)
    assert busy(large) == [64]


def test_no_stage_of_a_convolution_leaves_most_threads_idle():
    spec = "conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1)"
    assert min(busy(default_schedule(Workload.parse(spec), MANY))) > 32

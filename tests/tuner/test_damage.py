"""Under any schedule, a NaN, an infinity or an outlier reaches only the results that read it."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload
from registry.rules import complete, sample
from registry.schedule.rewrites import REWRITES
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import const
from tests.tuner.backends.cuda import proof
from tests.tuner.random_cases import random_steps, random_workload
from tests.tuner.test_random_schedules import TARGETS
from tuner.backends.cuda.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

IMAGE = "conv2d(f32[2,16,10,11], const.f32[20,16,3,3], padding=1)"
WINDOWS = [
    f"relu({IMAGE} + const.f32[20,1,1]) + f32[2,20,10,11]",
    "conv2d(tanh(f32[1,9,13,8]) * f32[1,9,13,8], f32[5,8,3,3], dilation=2, layout='NHWC')",
    "conv1d(f64[3,9,21], const.f64[17,9,3], padding=1)",
    "conv3d(f32[1,4,5,6,7], const.f32[6,4,3,3,3], padding=1)",
    "conv2d(f32[1,8,12,9], const.f32[8,8,5,3])",
]
# With the rewrite that each is to get. The sizes leave tails, which are filled with zeros.
REWRITTEN = [
    *((spec, "winograd") for spec in WINDOWS),
    ("conv2d_transpose(f32[2,5,6,7], const.f32[5,9,3,4], stride=2, padding=1)", "stride_phases"),
    ("conv2d(f32[2,16,7,9], const.f32[9,16,3,3], padding=4, dilation=4)", "skip_padding"),
    ("matmul(softmax(matmul(f32[2,21,16], f32[2,16,37])), f32[2,37,16])", "one_pass"),
    ("matmul(softmax(matmul(f32[3,2,16], f32[3,16,37])), f32[3,37,16])", "one_pass"),
    ("matmul(bf16[2,5,35], bf16[2,35,19])", None),
    ("conv2d(bf16[2,9,9,5], const.bf16[20,5,3,3], padding=1, layout='NHWC')", None),
]


def compiled(schedule):
    return tuner.compile(schedule.workload, schedule.target, schedule=schedule)


def listed(results):
    return [np.asarray(x) for x in (results if isinstance(results, tuple | list) else [results])]


def check_damage(run, workload, rng, rounds=3):
    """The reference's NaN tells which results read an element. The others must stay right."""
    inputs = sample_inputs(workload)
    clean = evaluate(workload, inputs)
    assert mismatch(listed(run(*inputs)), clean, 0.02) is None
    varying = [n for n, t in enumerate(workload.inputs) if is_float(t.dtype) and not t.constant]
    for position in [n for n in varying if inputs[n].size] * rounds:
        given = [x.copy() for x in inputs]
        place = rng.choice((0, -1, *(rng.randrange(given[position].size) for _ in range(4))))
        given[position].flat[place] = np.nan
        readers = list(map(np.isnan, evaluate(workload, given)))
        # A convolution's weights need not meet the zeros around and between its inputs.
        must_show = not ("conv" in workload.name and position == 1)
        for value in (np.nan, -np.inf, 1e9, 3e38):
            given[position].flat[place] = value
            for got, want, reads in zip(listed(run(*given)), clean, readers, strict=True):
                assert mismatch(np.where(reads, want.astype(got.dtype), got), want, 0.02) is None
                assert not (must_show and math.isnan(value)) or np.isnan(got[reads]).all()


def rewritten(spec, name, rng, target="cpu"):
    schedule = Schedule(spec, target)
    params = {"tile": rng.choice((2, 4))} if name == "winograd" else {}
    stages = (x for x in schedule.stages if REWRITES[name].build(schedule.plan.flow, x.definition))
    [*stages][-1].rewrite(name, **params)
    return schedule


@pytest.mark.parametrize(("spec", "name"), REWRITTEN)
@pytest.mark.sampled
def test_a_rewrite_spreads_no_damage(spec, name, long):
    for seed in range(6 if long else 1):
        rng = random.Random(f"{spec} {seed}")
        target = rng.choice(TARGETS)
        schedule = complete(rewritten(spec, name, rng, target) if name else Schedule(spec, target))
        check_damage(compiled(schedule), schedule.workload, rng)


def test_random_schedules_spread_no_damage(long):
    for seed in range(300 if long else 10):
        rng = random.Random(seed)
        workload, target = random_workload(rng), rng.choice(TARGETS)
        schedule = rng.choice((sample, random_steps))(workload, target, rng)
        check_damage(compiled(schedule), workload, rng, rounds=1)


def test_the_guard_reads_what_is_placed_in_other_stages():
    spec = "conv1d(conv1d(f32[2,8,19], const.f32[8,8,2]), const.f32[9,8,3]) + sum(f32[2,9,16,3], 3)"
    schedule = Schedule(spec)
    first, second, added = (x for x in schedule.stages if x.definition.tensor.reducer)
    if added.name.startswith("conv"):
        first, second, added = second, added, first
    for pad in (x for x in schedule.stages if x.name.startswith("pad")):
        pad.inline()
    image = second.rewrite("winograd", tile=4)[-3]
    schedule.stages[-1].inline(second)
    first.compute_at(image.loops[0])
    added.compute_at(second.loops[0])
    check_damage(compiled(schedule), schedule.workload, random.Random(0))


def test_the_guard_holds_at_a_dynamic_batch():
    schedule = complete(rewritten(IMAGE.replace("[2,", "[n,"), "winograd", random.Random(0)))
    check_damage(compiled(schedule), schedule.workload.bind(n=3), random.Random(0))


def test_the_guard_holds_on_a_gpu():
    proof.require_compilers()
    schedule = proof.decided(WINDOWS[0], winograd="tile 4")
    program, names = generate(schedule), [t.name for t in schedule.workload.inputs]
    library = proof.Library(program.source)

    def run(*inputs):
        return proof.emulate(program, library, dict(zip(names, inputs, strict=True)))

    check_damage(run, schedule.workload, random.Random(0), rounds=1)


def activations():
    """As after a ReLU, in channels of very different sizes, with weights that make up for those."""
    rng, sizes = np.random.default_rng(0), np.logspace(-4, 4, 16, dtype="f").reshape(16, 1, 1)
    x, w = (rng.standard_normal(shape, "f") for shape in ((2, 16, 10, 11), (20, 16, 3, 3)))
    return np.maximum(x - 0.5, 0) * sizes, w / sizes


@pytest.fixture(scope="module")
def winograd():
    schedule = Schedule(IMAGE)
    schedule.anchor.rewrite("winograd", tile=4)
    return compiled(complete(schedule))


def spoilt_cases():
    x, w = activations()
    for name, which, place, value in [
        ("an outlier in a faint channel", 0, (0, 0, 5, 5), 1e3),
        ("an outlier among the weights", 1, (3, 8, 0, 2), 1e9),
        ("an infinite weight", 1, (3, 8, 1, 1), np.inf),
    ]:
        given = [x.copy(), w.copy()]
        given[which][place] = value
        yield pytest.param(*given, id=name)
    alone = np.zeros_like(x)
    alone[1, 4, 6, 6] = 0.3
    yield pytest.param(alone, w, id="one element among zeros")
    yield pytest.param(np.sign(x) * 2e38, np.sign(w) * 1e-9, id="data whose transform overflows")
    yield pytest.param(np.sign(x) * 1e18, np.sign(w) * 1e18, id="products that overflow")


@pytest.mark.parametrize(("x", "w"), list(spoilt_cases()))
def test_each_result_is_as_exact_as_its_own_terms_allow(x, w, winograd):
    workload = Workload.parse(IMAGE)
    (want,), (terms,) = evaluate(workload, [x, w]), evaluate(workload, [abs(x), abs(w)])
    got, finite = winograd(x, w), np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (abs(got - want)[finite] <= 1e-4 * terms[finite]).all()


def test_the_guard_leaves_ordinary_tiles_alone(monkeypatch, empty_cache):
    def marking(flow, stage, tile):
        if not (made := real.build(flow, stage, tile)):
            return None
        direct = replace(made.repair.direct, body=const(math.inf, "float32"))
        return made._replace(repair=replace(made.repair, direct=direct))

    real = REWRITES["winograd"]
    monkeypatch.setitem(REWRITES, "winograd", real._replace(build=marking))
    schedule, (x, w) = Schedule(IMAGE), activations()
    schedule.anchor.rewrite("winograd", tile=4)
    run = compiled(complete(schedule))
    assert np.isfinite(run(x, w)).all() and not run(x * 0, w).any()
    x[1, 2, 5, 6] = 1e6
    repaired = np.zeros((2, 20, 10, 11), bool)
    repaired[1, :, 4:8, 4:8] = True
    np.testing.assert_array_equal(np.isinf(run(x, w)), repaired)

"""The probes fail a kernel that loses precision, and never one that is right."""

import random
from pathlib import Path

import numpy as np
import pytest

from registry import Schedule, Workload, ops, te
from registry.rules import complete, default_schedule, sample
from registry.workload.files import read_workloads
from tests.tuner.measure.faulty_worker import marked
from tests.tuner.measure.test_measurer import FaultyMeasurer
from tests.tuner.random_cases import random_workload
from tests.tuner.test_random_schedules import TARGETS
from tuner.kernel.compile import build
from tuner.reference.compare import Expected, mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.rounding import evaluate_with_bounds
from tuner.reference.samples import probe_inputs, sample_inputs

PROBES = ("realistic", "badly scaled")
SCRIPTS = Path(__file__).parents[3] / "scripts"


def verdict(workload, function, probe, slack=0):
    inputs = probe_inputs(workload, probe)
    return mismatch(function(*inputs), Expected(*evaluate_with_bounds(workload, inputs)), slack)


def in_half_precision(a, b):
    return a.astype("float16").astype("float32") @ b


def with_one_pass_variance(x, weight, bias):
    mean = x.mean(1, keepdims=True)
    variance = np.abs((x * x).mean(1, keepdims=True) - mean * mean)
    return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias


def without_the_maximum(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("spec", "careless", "probe"),
    [
        ("matmul(f32[16,64], f32[64,16])", in_half_precision, "realistic"),
        ("layer_norm(f32[8,64], f32[64], f32[64])", with_one_pass_variance, "badly scaled"),
        ("softmax(f32[8,64])", without_the_maximum, "badly scaled"),
        ("sum(f32[2000000])", lambda x: np.cumsum(x)[-1], "badly scaled"),
    ],
)
@np.errstate(all="ignore")
def test_a_loss_of_precision_passes_on_the_grid_and_fails_a_probe(spec, careless, probe):
    workload = Workload.parse(spec)
    grid = sample_inputs(workload)
    assert mismatch(careless(*grid), evaluate(workload, grid)) is None
    assert "instead of" in verdict(workload, careless, probe)


def test_a_would_be_leader_is_probed_unless_the_inputs_are_the_users():
    workload = Workload.parse("f32[40] * f32[40]")
    blurred, right = marked(workload, "blurred"), Schedule(workload)
    with FaultyMeasurer("cpu") as measurer:
        for results in (measurer.race([blurred, right]), list(measurer.measure([blurred, right]))):
            assert [result.status for result in results] == ["wrong", "ok"]
            assert results[0].error.startswith("on realistic data, output 0 has")
        for lenient in ({"inputs": sample_inputs(workload)}, {"tolerance": 1e-3}):
            assert measurer.race([blurred], **lenient)[0].status == "ok"


def assert_passes(schedule):
    kernel = build(schedule)
    for probe in PROBES if schedule.is_strict else PROBES[:1]:
        fault = verdict(schedule.workload, kernel, probe, schedule.tolerance or 0)
        assert fault is None, f"{probe}\n{schedule.workload}\n{schedule}"


def winograd(workload, tile):
    schedule = Schedule(workload)
    schedule.anchor.rewrite("winograd", tile=tile)
    return complete(schedule)


def test_right_kernels_of_random_workloads_pass(long):
    for seed in range(300 if long else 15):
        rng = random.Random(seed)
        workload, target = random_workload(rng), rng.choice(TARGETS)
        assert_passes(sample(workload, target, rng))
        if long:
            assert_passes(default_schedule(workload, target))


@pytest.mark.parametrize("name", ["suite", "shapes", "unseen"])
def test_right_kernels_of_real_layers_pass(name, long):
    workloads = sorted(read_workloads(SCRIPTS / f"{name}.txt"), key=lambda w: w.flops)
    for workload in workloads if long else workloads[:1]:
        assert_passes(default_schedule(workload))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-4), ("f64", 1e-10)])
def test_winograd_is_held_to_the_tolerance_of_its_type(dtype, tolerance):
    workload = Workload.parse(f"conv2d({dtype}[1,16,9,9], const.{dtype}[8,16,3,3], padding=1)")
    schedule = winograd(workload, 4)
    assert schedule.tolerance == pytest.approx(tolerance) and not schedule.is_strict
    assert_passes(schedule)


@pytest.mark.parametrize(
    "spec",
    [
        "dense(f32[16,768], const.f32[16,768])",
        "softmax(f32[8,100])",
        "layer_norm(f32[8,768], const.f32[768], const.f32[768])",
        "gelu(f32[1000])",
    ],
)
def test_bounds_on_realistic_data_are_finite_and_tight(spec):
    workload = Workload.parse(spec)
    (value,), (bound,) = evaluate_with_bounds(workload, probe_inputs(workload, "realistic"))
    assert bound.min() > 0 and bound.max() < 2e-4 * np.abs(value).max()


def test_there_is_no_bound_where_rounding_could_flip_a_decision():
    x = te.placeholder((2,))
    workload = Workload([x], [ops.cast(x * 10, "int32")])
    _, (bound,) = evaluate_with_bounds(workload, [np.array([0.3, 0.35], "float32")])
    assert bound.tolist() == [np.inf, 0]


@pytest.mark.parametrize(
    ("spec", "partial"),
    [
        ("relu(conv2d(f32[1,4,20,9], const.f32[6,4,3,3], padding=1))", True),
        ("matmul(softmax(matmul(f32[9,8,8], f32[9,8,8])), f32[9,8,8])", True),
        ("sum(matmul(f32[40,16], f32[16,8]), axis=0)", False),
    ],
)
def test_a_large_product_is_probed_at_both_ends_unless_that_leaves_nothing(
    spec, partial, monkeypatch
):
    monkeypatch.setattr("tuner.reference.interpreter._MOST_AT_ENDS", 1500)
    workload = Workload.parse(spec)
    inputs = probe_inputs(workload, "realistic")
    (whole,), (usual,) = evaluate_with_bounds(workload, inputs)
    (value,), (bound,) = evaluate_with_bounds(workload, inputs, ends=True)
    known = np.isfinite(bound)
    assert known.flat[0] and known.flat[-1] and known.all() != partial
    np.testing.assert_allclose([value[known], bound[known]], [whole[known], usual[known]], 1e-9)

"""Updates, scans and reducers of tuples: what they mean, under any schedule and at any size."""

import json
import random

import numpy as np
import pytest

import tuner
from registry import Registry, Workload, dispatch, te
from registry.errors import ScheduleError, TunebookError, WorkloadError
from registry.rules import complete, default_schedule, sample
from registry.schedule import Schedule, replay
from tests.tuner.random_cases import random_steps
from tests.tuner.sequential_cases import CASES
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.rounding import evaluate_with_bounds
from tuner.reference.samples import sample_inputs

N = te.dim("n")


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_numpy_and_the_definition_is_stored_whole(name):
    (workload, in_numpy), dynamic = CASES[name](19), CASES[name](N)[0]
    inputs = sample_inputs(workload)
    assert mismatch(in_numpy(*inputs), evaluate(workload, inputs), 1e-5) is None
    assert mismatch(in_numpy(*inputs), evaluate_with_bounds(workload, inputs)[0], 1e-5) is None
    assert dynamic.bind(n=19) == workload != dynamic.bind(n=20)
    assert dynamic.bind(n=20).family_hash == workload.family_hash
    for each in (workload, dynamic):
        assert str(Workload.from_json(each.to_json())) == str(each)
        assert Workload.from_json(each.to_json()) == each


def check_seed(name, seed):
    rng = random.Random(seed)
    workload, target = CASES[name](rng.choice((1, 6, 19, 40)))[0], rng.choice(TARGETS)
    inputs = sample_inputs(workload, seed)
    by_hand = random_steps(workload, target, rng)
    for schedule in (sample(workload, target, rng), rng.choice((by_hand, complete(by_hand)))):
        fault = mismatch(run_guarded(schedule, inputs, rng), evaluate(workload, inputs))
        assert fault is None, f"{workload}\n{schedule}"
        assert str(replay(workload, target, schedule.trace)) == str(schedule)


@pytest.mark.parametrize("name", CASES)
def test_random_schedules_match_the_reference(name):
    check_seed(name, len(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_many_random_schedules_match_the_reference(name):
    for seed in range(12):
        check_seed(name, 100 * len(name) + seed)


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"rows_mul", "rows_min"}))
def test_one_kernel_serves_every_size(name):
    workload, in_numpy = CASES[name](N)
    schedule = default_schedule(workload)
    constants = {
        x.name: array
        for x, array in zip(workload.inputs, sample_inputs(workload.bind(n=1)), strict=True)
        if x.constant
    }
    kernel = tuner.compile(workload, constants=constants, schedule=schedule)
    for n in (0, 1, 9, 70):
        given = zip(workload.inputs, sample_inputs(workload.bind(n=n)), strict=True)
        inputs = {x.name: constants.get(x.name, array) for x, array in given}
        got = kernel(**{name: x for name, x in inputs.items() if name not in constants})
        assert mismatch(got, in_numpy(*inputs.values()), 1e-4) is None, n


def test_a_scan_packs_its_weights_once_and_records_its_steps_in_place():
    workload = CASES["recurrence_with_a_product"](50)[0]
    schedule = default_schedule(workload)
    assert generate(schedule, ["x1"]).prepare is not None
    assert "scan step in 50:" in str(schedule)
    assert "copy of scan_record" not in str(schedule) and "scan_record = copy" not in str(schedule)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recurrence_with_a_product", "rows_add"])
def test_they_are_tuned_stored_and_served(name, tmp_path):
    workload, in_numpy = CASES[name](40)
    with Registry(tmp_path / "schedules.db") as db:
        tuner.tune(workload, db, trials=5, seed=0)
        assert {record.status for record in db.find(workload=workload)} == {"ok"}
        with dispatch(db):
            kernel, other = tuner.compile(workload), tuner.compile(CASES[name](48)[0])
    assert (kernel.resolution.kind, other.resolution.kind) == ("exact", "shared")
    inputs = sample_inputs(workload)
    assert mismatch(kernel(*inputs), in_numpy(*inputs), 1e-4) is None


def test_a_bad_index_is_reported_and_changes_nothing():
    workload = CASES["rows_set"](2)[0]
    assert workload.in_place == {workload.outputs[0]: workload.inputs[0]}
    x, out, new = np.zeros((9, 21), "f"), np.empty((9, 21), "f"), np.ones((2, 21), "f")
    for bad in (9, -10):
        with pytest.raises(TunebookError, match="out of range"):
            tuner.compile(workload)(x, np.array([bad, -1]), new, out=out)
        assert out[:8].sum() == 0
        with pytest.raises(TunebookError, match="out of range"):
            evaluate(workload, [x, np.array([bad, -1]), new])


def test_an_update_of_an_input_is_made_in_the_callers_array():
    kernel, x = tuner.compile(CASES["rows_add"](2)[0]), np.zeros((10, 21), "f")
    rows, new = np.array([3, 3]), np.ones((2, 21), "f")
    assert kernel(x[:9], rows, new, out=x[:9]).base is x
    np.testing.assert_array_equal(x.sum(1), 42 * (np.arange(10) == 3))
    for out, values in [(x[1:], new), (x[:9], x[:2])]:
        with pytest.raises(TunebookError, match="overlaps"):
            kernel(x[:9], rows, values, out=out)


def test_changes_that_may_meet_keep_their_order():
    (stage,) = Schedule(CASES["rows_set"](8)[0]).stages
    column, row = stage.loops
    for step in (stage.parallel, stage.vectorize, stage.unroll):
        with pytest.raises(ScheduleError, match="keep their order"):
            step(row)
    outer, inner = stage.split(row, 2)
    with pytest.raises(ScheduleError, match="keep their order"):
        stage.reorder(inner, outer)
    with pytest.raises(ScheduleError, match="it is an update"):
        stage.rfactor(outer)
    stage.parallel(column)


def test_states_that_start_alike_are_told_apart():
    x = te.placeholder((4,))

    def workload(pick):
        def step(t, a, b):
            return te.compute((4,), lambda i: a[i] * b[i] + (a, b)[pick][i]), x

        return Workload([x], te.fold(3, step, (x, x))[:1])

    assert workload(0) == workload(0) != workload(1)


def test_mistakes_are_refused_where_they_are_made():
    x, inside = te.placeholder((4,), name="x"), []

    def leaking(t, state):
        inside.append(te.compute((4,), lambda i: state[i] + 1))
        return inside[0]

    te.fold(2, leaking, x)
    for words, build in {
        "outside its scan": lambda: Workload([x], inside),
        "makes f32.3. of a state": lambda: te.scan(
            2, lambda t, s: te.compute((3,), lambda i: s[i]), x
        ),
        "a tensor for each state": lambda: te.fold(2, lambda t, a, b: a, (x, x)),
        "start as tensors": lambda: te.fold(2, lambda t, s: s, 0),
        "out of range": lambda: te.update(x, (4,), lambda i: (i + 1, 0)),
        "place, value": lambda: te.update(x, (4,), lambda i: x[i]),
        "cannot put float64": lambda: te.update(x, (), lambda: (0, te.cast(1, "float64"))),
        "by one of": lambda: te.update(x, (), lambda: (0, 1), "div"),
        "must give 2 values": lambda: te.reduce((), 4, lambda k: x[k], max, (0, 0)),
    }.items():
        with pytest.raises(WorkloadError, match=words):
            build()


@pytest.mark.parametrize("name", ["scan_in_a_scan", "states_that_change_places"])
def test_damaged_json_is_refused_or_is_another_sound_workload(name):
    text, rng = CASES[name](3)[0].to_json(), random.Random(0)
    refused = 0
    for _ in range(60):
        data = json.loads(text)
        stage = rng.choice([x for x in data["stages"] if x["reducer"]])
        node = rng.choice(stage["body"])
        node[rng.randrange(1, len(node))] = rng.randrange(len(data["stages"]))
        try:
            workload = Workload.from_json(data)
        except WorkloadError:
            refused += 1
        else:
            assert str(Schedule(workload))
    assert refused > 30

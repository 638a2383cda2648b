"""A model's plan: the search, what is served, and what is stored."""

import dataclasses
import json
import warnings

import numpy as np
import pytest

import tuner
from registry import Registry, Target, dispatch
from registry.dispatch.context import MissWarning
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx.networks import save
from tuner.build.compiled import CompiledModel
from tuner.cli import main
from tuner.kernel.expected import expecting
from tuner.planning import knapsack, models, probes
from tuner.planning.errors import Judge, error_of
from tuner.planning.precisions import PrecisionSearch
from tuner.planning.samples import Sample
from tuner.search.tune import TuningWarning

# The second product feeds an output that is not normalised, and so tolerates least.
NETWORK = """net (float[n, 64] x) => (y) {
    [first] a = MatMul (x, u)
    b = Tanh (a)
    [second] c = MatMul (b, v)
    d = Mul (c, faint)
    [third] e = MatMul (x, w)
    y = Add (d, e)
}"""
SECONDS = {"float32": 4e-3, "int16": 3e-3, "bfloat16": 3.5e-3, "int8": 1e-3, "int4": 5e-3}


def network(path, seed=0):
    rng = np.random.default_rng(seed)
    weights = {x: rng.standard_normal((64, 64), np.float32) / 8 for x in "uvw"}
    return save(path, NETWORK, weights=weights | {"faint": np.full(64, 0.05, np.float32)})


def inputs(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((48, 64), np.float32) + 1} for _ in range(count)]


def scripted(patch):
    """Times follow from the types of the weights, and no layer is tuned."""
    profile = CompiledModel.profile

    def times(self, feeds, runs):
        def seconds(layer):
            types = [x.dtype for x in layer.sources if x.constant and len(x.shape) > 1]
            return SECONDS["int4" if "uint8" in types else types[0]] if types else 1e-6

        rows = zip(profile(self, feeds, runs=1), self.model.layers, strict=True)
        return [row._replace(seconds=seconds(layer)) for row, layer in rows]

    patch.setattr(CompiledModel, "profile", times)
    patch.setattr(models.ModelTuning, "search", lambda *_: ([], []))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    path = network(folder / "net.onnx")
    with pytest.MonkeyPatch.context() as patch, Registry(folder / "db") as db:
        scripted(patch)
        tuner.tune(tuner.load_onnx(path, max_error=0.004), db, samples=inputs(9))
        yield path, db


@pytest.fixture
def copied(searched, tmp_path, monkeypatch):
    scripted(monkeypatch)
    searched[1].backup(tmp_path / "copy.db")
    with Registry(tmp_path / "copy.db") as db:
        yield searched[0], db


def served(path, db, max_error, target="cpu"):
    with dispatch(db):
        return tuner.compile(tuner.load_onnx(path, max_error=max_error), target)


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(probes, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))


def test_the_layers_that_tolerate_it_are_narrowest_and_the_budget_holds(searched):
    own, run = served(*searched, None), served(*searched, 0.004)
    assert (run.plan.kind, own.plan.error) == ("exact", 0)
    assert set(own.plan.precisions.values()) == {"float32"}
    assert run.plan.precisions["first"] == run.plan.precisions["second"] == "int8"
    assert run.plan.precisions["third"] != "int8"
    errors = [error_of(own(x), run(x)) for x in inputs(20, seed=1)]
    assert run.plan.error / 2 < max(errors) <= 0.004 and "int8" in run.plan.explain()


def test_another_budget_needs_no_second_search(searched):
    run = served(*searched, 0.1)
    assert set(run.plan.precisions.values()) == {"int8"} and 0.004 < run.plan.error < 0.1
    (model,) = searched[1].models()
    assert [x.plan.error for x in model.plans] == sorted(x.plan.error for x in model.plans)
    assert model.plans[-1].seconds == pytest.approx(3e-3, 0.01)
    assert model.plans[-1].plan.before == pytest.approx(12e-3, 0.01)


def test_a_saved_model_keeps_its_plan(searched, tmp_path):
    (run := served(*searched, 0.004)).save(tmp_path / "saved")
    loaded, (x,) = tuner.load(tmp_path / "saved"), inputs(1)
    assert loaded.plan[:4] == run.plan[:4]
    np.testing.assert_array_equal(loaded(x)["y"], run(x)["y"])


def test_other_weights_are_never_served_a_plan_and_are_told_once(searched, tmp_path):
    model = tuner.load_onnx(network(tmp_path / "other.onnx", seed=1), max_error=0.1)
    with dispatch(searched[1]), warnings.catch_warnings(record=True, action="always") as told:
        kinds = {tuner.compile(model).plan.kind for _ in range(2)}
    assert kinds == {"default"} and [x.category for x in told] == [MissWarning]
    assert "samples" in str(told[0].message)


def test_a_repeated_search_does_nothing_again(copied, monkeypatch):
    path, db = copied
    forbid(monkeypatch, "observed", "Switches")
    before = db.models()
    tuner.tune(tuner.load_onnx(path, max_error=0.004), db, samples=inputs(9)[::-1])
    assert db.models() == before


@pytest.mark.slow
def test_a_search_that_ran_out_of_time_goes_on(searched, monkeypatch):
    scripted(monkeypatch)
    path, model = searched[0], tuner.load_onnx(searched[0], max_error=0.1)
    with Registry(":memory:") as db:
        with monkeypatch.context() as short:  # It has time for the first precision alone.
            short.setattr(PrecisionSearch, "_has_time", False)
            tuner.tune(model, db, samples=inputs(9))
        assert "int8" not in served(path, db, 0.1).plan.precisions.values()
        tuner.tune(model, db, samples=inputs(9))
        assert set(served(path, db, 0.1).plan.precisions.values()) == {"int8"}


def test_a_lowered_model_tells_its_precisions(searched):
    plan = tuner.compile(tuner.load_onnx(searched[0], {"n": 2}, "int16")).plan
    assert (plan.kind, list(plan.precisions.values())) == ("default", ["int16"] * 3)


def test_a_second_target_is_lent_a_plan_and_then_measures_only_times(copied, monkeypatch):
    (path, db), other = copied, Target.parse(f"cpu -threads={Target.host().threads + 1}")
    first = served(path, db, 0.004).plan
    assert served(path, db, 0.004, other).plan[1:3] == first[1:3]
    forbid(monkeypatch, "observed", "Switches")
    tuner.tune(tuner.load_onnx(path, max_error=0.004), db, target=other)
    plan = served(path, db, 0.004, other).plan
    assert (plan.kind, plan.record.target, plan[1:3]) == ("exact", other, first[1:3])


def test_a_veto_withdraws_what_was_stored_and_finds_a_plan_that_is_accepted(copied):
    path, db = copied

    def accept(want, got):
        return error_of(want, got) < 3e-4

    tuner.tune(tuner.load_onnx(path, max_error=0.1), db, samples=inputs(9), accept=accept)
    own, run = served(path, db, None), served(path, db, 0.1)
    assert all(accept(own(x), run(x)) for x in inputs(9)) and run.plan.kind == "exact"


@pytest.mark.slow
def test_harder_samples_raise_the_error_of_a_stored_plan(copied):
    path, db = copied
    harder = [{"x": x["x"] / 300} for x in inputs(6, seed=2)]  # Centring no longer suits these.
    tuner.tune(tuner.load_onnx(path, max_error=0.02), db, samples=harder)
    own, run = served(path, db, None), served(path, db, 0.02)
    assert max(error_of(own(x), run(x)) for x in harder) <= 0.02


def test_a_budget_that_nothing_meets_says_what_would(copied):
    path, db = copied
    with pytest.warns(TuningWarning, match=r"keeps its own precision.*has an error of"):
        tuner.tune(tuner.load_onnx(path, max_error=1e-9), db, samples=inputs(9))
    assert served(path, db, 1e-9).plan.error == 0


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (inputs(2), "too few samples: 2. Give at least 3"),
        (inputs(1) * 5, "1 among these 5, which repeat"),
        (inputs(1)[0], "a list of inputs by name"),
        ([*inputs(3), {"z": np.zeros(1)}], "sample 3: input 'x' is missing"),
        ([*inputs(3), {"x": np.zeros((2, 3), "f")}], r"sample 3: input 'x' must have shape"),
        ([{"x": np.full((2, 64), np.nan, "f")}, *inputs(3)], "sample 0: input 'x' has a NaN"),
        (lambda: None, "ran no compiled graph"),
    ],
)
def test_bad_samples_are_refused_and_nothing_is_lost(searched, samples, words):
    path, db = searched
    before = db.models()
    with pytest.raises(ArgumentError, match=words):
        tuner.tune(tuner.load_onnx(path, max_error=0.01), db, samples=samples)
    assert db.models() == before


def test_bad_budgets_are_refused(searched):
    for budget in (-0.1, 2, float("nan"), "0.1", True):
        with pytest.raises(ArgumentError, match="max_error is a share"):
            tuner.load_onnx(searched[0], max_error=budget)
    with pytest.raises(ArgumentError, match="not both"):
        tuner.load_onnx(searched[0], precision="int8", max_error=0.1)
    with pytest.raises(ArgumentError, match="needs samples"):
        tuner.tune(tuner.load_onnx(searched[0], {"n": 2}, max_error=0.1), ":memory:")


def test_a_manual_plan_is_measured_and_pinned_but_never_served_without_a_budget(copied):
    path, db = copied
    model = tuner.load_onnx(path)
    record = db.commit_plan(
        model, {"f*": "int4", "third": "float32", "*": "int16"}, samples=inputs(3)
    )
    run, own = served(path, db, 0.1), served(path, db, None)
    assert run.plan.precisions == {"first": "int4", "second": "int16", "third": "float32"}
    assert (run.plan.kind, run.plan.record, own.plan.error) == ("manual", record, 0)
    assert error_of(own(x := inputs(1, 5)[0]), run(x)) == pytest.approx(run.plan.error, rel=0.4)
    with pytest.raises(ArgumentError, match=r"'fourth' matches no layer.*'first', 'second'"):
        db.commit_plan(model, {"fourth": "int8"})


def test_a_plan_that_does_not_fit_is_passed_over(copied):
    path, db = copied
    (model,) = db.models()
    plan = dataclasses.replace(model.plans[0].plan, precisions={"only": "int8"}, choices={})
    db.plans.commit(model.key, "cpu", plan, 1e-6)
    assert "it is for 1 layers, and the model has 3" in served(path, db, 0.1).plan.explain()


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main(list(arguments)) == status
        return capsys.readouterr()

    return run


def test_the_commands_search_explain_time_and_save(copied, tmp_path, cli):
    path, _ = copied
    files = [str(tmp_path / f"{n}.npz") for n in range(9)]
    for file, x in zip(files, inputs(9), strict=True):
        np.savez(file, **x)
    given = [str(path), "--db", str(tmp_path / "copy.db"), "--max-error", "0.004"]
    assert (
        "nothing.npz: No such file" in cli("tune", *given, "--samples", "nothing.npz", status=1).err
    )
    told = json.loads(cli("explain", *given, "--dim", "n=4,48", "--json").out)[0]
    assert (told["kind"], told["precisions"]["first"]) == ("exact", "int8")
    timed = cli("bench", *given, "--rounds", "1", "--json", "--samples", *files)
    (report,) = json.loads(timed.out)
    assert report["samples"] == 9 and told["error"] / 2 < report["error"] <= 0.004
    gate = cli("check", *given, "--dim", "n=4,48", "--json", status=1)  # No layer is tuned.
    assert [bool(row["fault"]) for row in json.loads(gate.out)][:2] == [False, True]
    cli("compile", *given, "-o", str(tmp_path / "saved"))
    assert tuner.load(tmp_path / "saved").plan.error == told["error"]
    assert "give --max-error" in cli("compile", *given[:-2], "-o", str(tmp_path / "saved")).err


def test_the_gate_takes_the_sizes_of_the_plan(searched, cli):
    path, db = searched
    gate = ["check", str(path), "--db", db.location, "--max-error", "0.004"]
    untuned = cli(*gate, status=1)
    assert "1 of 1 plan pass" in untuned.out and "[n=48]: it gets the default" in untuned.out
    assert "--require plan" in untuned.err
    cli(*gate, "--require", "plan")
    fixed = cli(*gate, "--require", "plan", "--dim", "n=48", status=1)
    assert "it has no plan" in fixed.out and "leave --dim out" in fixed.err
    assert "--max-error" in cli(*gate[:-2], "--require", "plan", status=2).err


def test_samples_may_be_a_folder_and_are_asked_for_before_sizes(searched, tmp_path, cli):
    tune = ["tune", str(searched[0]), "--db", ":memory:", "--max-error", "0.1"]
    assert "needs samples" in cli(*tune, status=1).err
    assert "no .npz file in" in cli(*tune, "--samples", str(tmp_path), status=1).err
    for n, x in enumerate(inputs(2)):
        np.savez(tmp_path / f"{n}.npz", **x)
    assert "too few samples: 2." in cli(*tune, "--samples", str(tmp_path), status=1).err


def test_the_knapsack_is_near_the_best_of_all_choices():
    rng = np.random.default_rng(0)
    for _ in range(50):
        squares, seconds = rng.random((2, 6, 3)) * [[[0, 0.05, 1]], [[0, 0.3, 0.3]]]
        seconds += [1, 0.6, 0.3]
        options = [
            list(map(knapsack.Option, *each, "abc")) for each in zip(squares, seconds, strict=True)
        ]
        every = np.indices([3] * 6).reshape(6, -1).T
        sums = [x[np.arange(6), every].sum(1) for x in (squares, seconds)]
        chosen, error = knapsack.fastest(options, 0.8)
        own = seconds[np.arange(6), list(map("abc".index, chosen))].sum()
        assert error <= 0.8 and own <= 1.1 * sums[1][sums[0] <= 0.64].min()


def test_a_plan_brings_a_variant_for_its_sizes_and_a_trial_has_no_other(searched):
    def sizes(run):
        return [[x["n"] for x in each.selector.samples] for each in run.selections.values()]

    assert all(48 in x and len(x) > 1 for x in sizes(served(*searched, 0.004)))
    model = tuner.load_onnx(searched[0])
    assert not any(48 in x for x in sizes(tuner.compile(model)))
    with expecting([{"n": 48}], trial=True):
        assert all(x == [48] for x in sizes(tuner.compile(model)))


def test_errors_that_scatter_widely_are_expected_to_go_well_beyond_the_largest():
    want, feeds = {"y": np.ones(4)}, [Sample("", {"n": n}, {}) for n in range(8)]
    judge = Judge(lambda _: want, feeds)
    assert judge.verdict(lambda _: {"y": want["y"] + 0.01}).error == pytest.approx(0.01)
    scattered = judge.verdict(lambda x: {"y": want["y"] + 0.01 / 2 ** x["n"]})
    assert scattered.error == pytest.approx(0.03)


@pytest.mark.parametrize(("on_seen", "error"), [(0.05, 0.05), (1e-4, 0.01)])
def test_a_sample_that_calibrates_can_only_raise_the_error(on_seen, error):
    want, (seen, *held_out) = {"y": np.ones(4)}, [Sample("", {"n": n}, {}) for n in range(4)]
    judge = Judge(lambda _: want, held_out, [seen])
    verdict = judge.verdict(lambda x: {"y": want["y"] + (0.01 if x["n"] else on_seen)})
    assert verdict.error == pytest.approx(error)

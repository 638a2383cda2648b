"""Workloads as JSON: what is written comes back, and what is damaged is refused."""

import json
import random
import sys

import pytest

from registry.errors import ArgumentError, WorkloadError
from registry.workload import Workload, te
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

SPEC = "take(max_pool2d(f32[n,2,4,4] * f32[1,1,1,1], 3, 1, 1), i32[2], 1)"
JUNK = [None, True, -1, 0, 1, 2, 5, 2**70, 1.5, "", "n", "add", "int8", "bool", [], [0], {}, [[]]]


def test_names_the_spec_and_special_values_survive():
    workload = Workload.parse(SPEC, "<script>é")
    for data in (workload.to_json(), json.loads(workload.to_json())):
        again = Workload.from_json(data)
        assert (again, again.name, again.spec) == (workload, "<script>é", workload.spec)
        assert str(again) == str(workload)
    assert '"-inf"' in workload.to_json()


def test_every_operation_survives():
    x, flags = te.placeholder((4,), "float64"), te.placeholder((4,), "bool")

    def element(i):
        v = te.abs(-x[i]) // 2 % te.floor(x[i]) / te.round(te.log(te.sqrt(te.erf(x[i]))))
        chosen = ~flags[i] | (v != float("nan")) & (flags[i] == (v <= 1))
        return te.where(chosen, te.cast(te.minimum(v, -0.0), "int16"), te.cast(v, "bool") + i)

    workload = Workload([x, flags], [te.compute((4,), element)])
    assert Workload.from_json(workload.to_json()) == workload


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "upgrade tunebook"),
        ('"shape":[4]', '"shape":[3]', "out of range"),
        ('["exp","float32"', '["exp","int32"', "cannot give int32"),
        ('["exp","float32"', '["system","float32"', "no operation 'system'"),
        ('["load",0,0]', '["load",1,0]', "not defined before"),
        ('["load",0,0]', '["load",0]', "wrong indices"),
        ('"reducer":null', '"reducer":"sum"', "reducer"),
        ('"outputs":[1]}', '"outputs":[1]', "Expecting"),
    ],
)
def test_damage_is_named(old, new, message):
    text = Workload.parse("exp(f32[4])").to_json()
    assert old in text
    with pytest.raises(WorkloadError, match=f"cannot read the workload's JSON: .*{message}"):
        Workload.from_json(text.replace(old, new))


@pytest.mark.parametrize(
    "data", ["", "[]", "[" * 100_000, b"\xff", " " * 5_000_000, None], ids=type
)
def test_what_is_no_workload_at_all(data):
    with pytest.raises(WorkloadError):
        Workload.from_json(data)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_random_damage_is_refused_or_leaves_a_workload_that_runs():
    rng, text = random.Random(0), Workload.parse(SPEC).to_json()
    refused = 0
    for _ in range(500):
        data = json.loads(text)
        container, key = rng.choice(list(places(data)))
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(JUNK)
        try:
            workload = Workload.from_json(data)
            workload = workload.bind(**dict.fromkeys(workload.dims, 2))
            outputs = evaluate(workload, sample_inputs(workload))
        except (WorkloadError, ArgumentError):
            refused += 1
        else:
            assert [a.shape for a in outputs] == [t.shape for t in workload.outputs]
            assert Workload.from_json(workload.to_json()) == workload
    assert 350 < refused < 500


def test_a_stored_definition_outlives_a_change_of_the_hashes(monkeypatch):
    before = Workload.parse("relu(f32[4])")
    stored = before.to_json()
    for name, module in list(sys.modules.items()):
        if name.startswith("registry.workload.") and hasattr(module, "CANONICAL_VERSION"):
            monkeypatch.setattr(module, "CANONICAL_VERSION", 2)
    assert Workload.from_json(stored).hash == Workload.parse("relu(f32[4])").hash != before.hash

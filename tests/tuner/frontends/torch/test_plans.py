"""Plans through both of PyTorch's ways in."""

import collections

import pytest
import torch

import tuner
from registry import Registry, dispatch
from registry.dispatch.context import MissWarning
from tests.tuner.planning.test_plans import scripted


def network():
    torch.manual_seed(0)
    parts = {
        "attention": torch.nn.Linear(64, 96),
        "act": torch.nn.Tanh(),
        "out": torch.nn.Linear(96, 64),
    }
    return torch.nn.Sequential(collections.OrderedDict(parts)).eval()


def test_layers_are_matched_by_their_modules_and_weights_by_their_bytes():
    module, x = network(), torch.randn(40, 64)
    model = tuner.from_torch(module, x, max_error=0.1)
    with Registry(":memory:") as db, dispatch(db):
        db.commit_plan(model, {"attention.*": "int16"})
        assert list(tuner.compile(model).plan.precisions.values()) == ["int16", "float32"]
        module.out.weight.data[63, 63] += 1
        with pytest.warns(MissWarning, match="other weights"):
            assert tuner.compile(model).plan.kind == "default"


def test_a_function_gives_the_samples_of_a_compiled_module(monkeypatch):
    scripted(monkeypatch)
    module, x = network(), torch.randn(7, 40, 64)
    fast = torch.compile(module, backend="tunebook", options={"max_error": 0.1})
    with Registry(":memory:") as db, torch.no_grad():
        with dispatch(db) as block, pytest.warns(MissWarning):
            exact = fast(x[0])
        tuner.tune(block, db, samples=lambda: [fast(each) for each in x[1:]])
        with dispatch(db):
            error = (fast(x[0]) - exact).norm() / exact.norm()
    assert 1e-3 < error < 0.1

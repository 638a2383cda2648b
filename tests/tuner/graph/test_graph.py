"""A graph is a value, whose operators are each defined once."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tuner
from registry import Workload, te
from registry.errors import ArgumentError
from registry.workload import spec
from tests.registry.store.support import ROOT
from tests.tuner.graph import by_hand
from tuner.graph.assemble import model_of
from tuner.graph.hashes import structural_hash
from tuner.graph.operators import base
from tuner.graph.operators.elementwise import Elementwise
from tuner.graph.passes.order import PASSES, run_passes
from tuner.graph.printing import printed


def file(text, **opsets):
    imports = ", ".join(f'"{domain}" : {n}' for domain, n in {"": 18, **opsets}.items())
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> g {text}")


def test_a_graph_built_by_hand_is_fused_and_run_without_a_front_end():
    command = [sys.executable, "-m", "tests.tuner.graph.by_hand"]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert seen["layers"] == ["conv", "pool", "join", "dense", "softmax"]
    assert seen["dims"] == ["n"]  # The join showed that `rows` is `n`.
    assert seen["error"] < 1e-5
    assert not [name for name in seen["modules"] if "onnx" in name or "tuner.frontends" in name]


def test_one_class_makes_an_operator_for_specs_onnx_and_pytorch():
    torch = pytest.importorskip("torch")

    class Squash(Elementwise, spec="squash", onnx="toy.Squash", aten="toy.squash"):
        gain: float = 1.0

        def element(self, x):
            return x * self.gain / (te.abs(x) + 1)

    @torch.library.custom_op("toy::squash", mutates_args=())
    def squash(x: torch.Tensor, gain: float) -> torch.Tensor:
        return x * gain / (x.abs() + 1)

    class Module(torch.nn.Module):
        def forward(self, x):
            return squash(x, 2.5)

    squash.register_fake(lambda x, gain: torch.empty_like(x))
    x = torch.randn(3, 8)
    try:
        workload = Workload.parse("squash(f32[3,8], gain=2.5)")
        text = "(float[3, 8] x) => (y) { y = toy.Squash <gain = 2.5> (x) }"
        models = tuner.load_onnx(file(text, toy=1)), tuner.from_torch(Module(), x)
    finally:
        del spec.OPERATORS["squash"], base.IN_ONNX["toy.Squash"], base.IN_ATEN["toy.squash"]
    assert [layer.workload.hash for x in models for layer in x.layers] == [workload.hash] * 2
    results = [next(iter(tuner.compile(each)({"x": x}).values())) for each in models]
    for result in (*results, tuner.compile(workload)(x)):
        np.testing.assert_allclose(result, squash(x, 2.5), rtol=1e-6)


def test_a_model_prints_its_graph_with_types():
    lines = str(model_of(by_hand.graph())).splitlines()
    assert lines[1:4] == [
        "input image: f32[n,3,4,4]",
        "input extra: f32[n,2]",
        "%0: f32[n,4,4,4] = Conv(image, const.f32[4,3,1,1])  # conv",
    ]
    assert lines[-2:] == ["%6: f32[n,5] = Softmax(%5)  # softmax", "output scores = %6"]


def test_passes_leave_their_operand_as_it_was():
    before = printed(graph := by_hand.graph())
    for each in PASSES:
        each(graph)
    assert printed(graph) == before != printed(run_passes(graph))


def test_the_hash_follows_structure_and_not_names_or_weights():
    def hashed(op, name, weight):
        weights = ", ".join([str(weight)] * 12)
        text = (
            f"(float[n, 12] x) => (y) <float[12] w = {{{weights}}}> {{ [{name}] y = {op} (x, w) }}"
        )
        return structural_hash(tuner.load_onnx(file(text)).graph)

    assert hashed("Add", "a", 1.5) == hashed("Add", "b", 2.5) != hashed("Mul", "a", 1.5)


def test_a_saved_model_keeps_its_graph_and_is_specialised_to_unusual_sizes(tmp_path):
    text = """(float[n, 3] x, float[m, 3] b) => (y) <int64[1] zero = {0}, int64[1] four = {4}> {
        sum = Add (x, b)
        y = Slice (sum, zero, four, zero)
    }"""
    model = tuner.load_onnx(file(text))
    tuner.compile(model).save(tmp_path / "saved")
    run = tuner.load(tmp_path / "saved")
    assert str(run.model) == str(model)
    for n, m in [(6, 6), (2, 2), (5, 1)]:
        x, b = (np.random.default_rng(size).random((size, 3), "f") for size in (n, m))
        np.testing.assert_array_equal(run({"x": x, "b": b})["y"], (x + b)[:4])
    with pytest.raises(ArgumentError, match="must have shape"):
        run({"x": np.ones((5, 3), "f"), "b": np.ones((2, 3), "f")})

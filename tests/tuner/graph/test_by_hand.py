"""A graph needs no file format."""

import json
import subprocess
import sys

from tests.registry.store.support import ROOT


def test_a_graph_built_by_hand_is_fused_and_run_without_a_front_end():
    command = [sys.executable, "-m", "tests.tuner.graph.by_hand"]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert seen["layers"] == ["conv", "pool", "join", "dense", "softmax"]
    assert seen["dims"] == ["n"]  # The join showed that `rows` is `n`.
    assert seen["error"] < 1e-5
    assert not [name for name in seen["modules"] if "onnx" in name or "tuner.frontends" in name]

"""`tuner.InferenceSession` beside the real one."""

import numpy as np
import pytest

import tuner
from registry import Registry
from registry.errors import ArgumentError
from tests.tuner.frontends.onnx import networks
from tests.tuner.graph import decoders
from tests.tuner.runtime.test_pool import run_script

onnxruntime = pytest.importorskip("onnxruntime")

TEXT = """net (float["batch size", 8] x, int64["batch size"] n)
    => (float["batch size", 8] y, bool["batch size"] big, double["batch size"] wide) {
    y = Relu(x)
    wide = Cast<to = 11>(n)
    big = Cast<to = 9>(n)
}"""
FEEDS = {"x": networks.floats(3, 8), "n": [0, 1, 2]}


def described(args):
    return [(x.name, x.type, x.shape) for x in args]


def test_it_answers_as_onnx_runtime_does(tmp_path):
    model = decoders.parsed(TEXT)
    model.metadata_props.add(key="stride", value="32")
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    theirs = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    ours = tuner.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    assert ours.get_providers() == theirs.get_providers() and ours._model_path == str(path)
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert ours.get_modelmeta().custom_metadata_map == {"stride": "32"}
    for names in (None, [], ["wide", "y"]):
        got, expected = (x.run(names, FEEDS) for x in (ours, theirs))
        assert type(got) is list and len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    with pytest.raises(ArgumentError, match="there is no output 'z': there are y, big, wide"):
        ours.run(["z"], FEEDS)


def test_it_takes_a_registry_threads_and_the_options_of_load_onnx(tmp_path):
    source, options = decoders.parsed(TEXT).SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, wishes = 3, {"dims": {"batch size": 3}, "outputs": ["y"]}
    with Registry(db := tmp_path / "team.db") as registry:
        (task,) = tuner.load_onnx(source, **wishes).tasks
        registry.commit_manual(task.workload, lambda *_: True, target="cpu -threads=3")
    session = tuner.InferenceSession(source, options, db=db, **wishes)
    assert described(session.get_outputs()) == [("y", "tensor(float)", [3, 8])]
    assert session.compiled.target.threads == 3
    assert [x.resolution_for({}).kind for x in session.compiled.selections.values()] == ["manual"]
    with pytest.raises(ArgumentError, match="no option 'max_eror'"):
        tuner.InferenceSession(source, max_eror=0.1)


def test_a_saved_model_keeps_to_the_threads_that_it_is_given(tmp_path):
    model = decoders.parsed("net (float[900, 900] x) => (y) { y = Exp(x) }")
    tuner.compile(tuner.load_onnx(model), "cpu -threads=2").save(saved := tmp_path / "net.tunebook")
    with pytest.raises(ArgumentError, match="its precision cannot be chosen any more"):
        tuner.InferenceSession(saved, precision="int8")
    run_script(f"""
import sys, types, tuner
for threads in (1, 2)[:len(os.sched_getaffinity(0))]:
    options = types.SimpleNamespace(intra_op_num_threads=threads)
    session = tuner.InferenceSession({str(saved)!r}, options)
    (y,) = session.run(None, dict(x=np.zeros((900, 900), "f")))
    assert (y == 1).all() and len(workers()) == threads - 1
assert not {{"onnx", "sqlalchemy", "tuner.lower"}} & sys.modules.keys()
""")


def test_it_takes_sequences_optionals_and_a_vector_for_a_scalar():
    text = """net (seq(float[n]) rows, optional(float[2]) maybe, int64 at)
        => (seq(float[n]) fewer, optional(float[2]) same) {
        fewer = SequenceErase(rows, at)
        same = Identity(maybe)
    }"""
    source = decoders.parsed(text).SerializeToString()
    theirs = onnxruntime.InferenceSession(source)
    ours = tuner.InferenceSession(source, disabled_optimizers=["ConstantFolding"])
    for method in ("get_inputs", "get_outputs"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    feeds = {"rows": [networks.floats(n) for n in (1, 2, 3)], "maybe": None, "at": np.array([1])}
    np.testing.assert_equal(ours.run(None, feeds), [feeds["rows"][::2], None])
    with pytest.raises(ArgumentError, match="input 'maybe' is no tensor of float32"):
        ours.run(None, feeds | {"maybe": [[1], []]})

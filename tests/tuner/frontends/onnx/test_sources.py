"""A model comes from a path, from bytes or from a ModelProto."""

import onnx
import pytest

import tuner
from registry.errors import ArgumentError, ModelError
from tests.tuner.frontends.onnx.networks import assert_right, floats, save

TEXT, WEIGHTS = "net (float[n, 96] x) => (y) { y = MatMul (x, w) }", {"w": (96, 96)}


@pytest.mark.parametrize("read", [bytes, bytearray, memoryview, onnx.load_from_string])
def test_each_gives_the_model_of_the_file(tmp_path, read):
    path = save(tmp_path / "net.onnx", TEXT, weights=WEIGHTS)
    source = read(path.read_bytes())
    model = tuner.load_onnx(source)
    if read is bytearray:
        source[:] = bytes(len(source))
    assert model.tasks[0].workload == tuner.load_onnx(path).tasks[0].workload
    assert_right(tuner.compile(model), path, {"x": floats(3, 96)})


def test_what_cannot_be_read_says_why(tmp_path):
    options = {"save_as_external_data": True, "location": "weights"}
    path = save(tmp_path / "net.onnx", TEXT, weights=WEIGHTS, **options)
    assert_right(tuner.compile(tuner.load_onnx(onnx.load(path))), path, {"x": floats(3, 96)})
    for source, words in [
        (path.read_bytes(), "weights are in 'weights'.*pass that path"),
        (path.read_bytes()[:-9], "cannot load the model: it is cut short"),
        (b"", "empty"),
        (onnx.ModelProto(), "empty"),
    ]:
        with pytest.raises(ModelError, match=words):
            tuner.load_onnx(source)
    for arguments in ([None], [3]):
        with pytest.raises(ArgumentError, match="a path, bytes or a ModelProto"):
            tuner.load_onnx(*arguments)

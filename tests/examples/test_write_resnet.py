"""The demo's model compiles, and gives what ONNX's reference does."""

import onnx

import tuner
from examples.write_resnet import picture, resnet
from tests.tuner.frontends.onnx.networks import assert_right


def test_a_narrow_one_is_right(tmp_path):
    onnx.save(resnet((4, 8), 16), path := tmp_path / "resnet.onnx")
    assert_right(tuner.compile(tuner.load_onnx(path)), path, {"image": picture(0, 16)})

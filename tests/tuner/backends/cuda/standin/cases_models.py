"""Models on the GPU. `test_runtime.py` runs these against the stand-in driver."""

import numpy as np
import pycuda.driver as cuda
import pytest
from pycuda import gpuarray

import tuner
from registry.errors import ArgumentError
from scripts.gpu.peers import on_device
from tests.tuner.backends.cuda.standin.cases_calls import (
    Foreign,
    calls_of,
    context as context,
    copies,
)
from tests.tuner.frontends.onnx import networks
from tests.tuner.graph import decoders

IMAGE = networks.floats(2, 3, 8, 8)


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    path = networks.residual(tmp_path_factory.mktemp("models") / "residual.onnx")
    return path, tuner.compile(tuner.load_onnx(path), "cuda")


def test_its_layers_results_stay_on_the_device(residual):
    path, run = residual
    networks.assert_right(run, path, {"image": IMAGE})
    before = copies()
    networks.assert_right(run, path, {"image": -IMAGE})
    assert copies() == before + 2
    timed = run.profile({"image": IMAGE}, runs=1)
    assert [layer.name for layer in timed] == [layer.name for layer in run.model.layers]


def test_a_warm_call_is_one_graph_launch_on_the_caller_s_stream(residual, context):
    (_, run), stream = residual, cuda.Stream(1)
    image, logits = gpuarray.to_gpu(0 * IMAGE), gpuarray.empty((2, 5), "float32")
    inputs, out = (
        {n: Foreign(x, stream=stream.handle)} for n, x in (("image", image), ("logits", logits))
    )
    assert run(inputs, out=out)["logits"] is out["logits"]
    cuda.memcpy_htod_async(image.ptr, IMAGE, stream)
    calls = calls_of(lambda: run(inputs, out=out))
    assert calls == {"cuGraphLaunch": 1, "cuCtxGetCurrent": 1, "cuStreamIsCapturing": 1}
    stream.synchronize()
    np.testing.assert_array_equal(logits.get(), run({"image": IMAGE})["logits"])


def test_other_arrays_and_sizes_correct_the_graph_and_do_not_rebuild_it(residual):
    path, run = residual
    networks.assert_right(run, path, {"image": IMAGE})
    run({"image": IMAGE[:1]})  # It may have variants of its own.

    def others():
        for batch in (1, 3, 1):
            for each in (run, on_device(run)):
                networks.assert_right(each, path, {"image": networks.floats(batch, 3, 8, 8)})

    calls = calls_of(others)
    assert (calls["cuGraphLaunch"], calls["cuGraphCreate"], calls["cuLaunchKernel"]) == (6, 0, 0)
    assert run({"image": IMAGE[:0]})["logits"].shape == (0, 5)


def test_a_saved_model_takes_device_arrays(residual, tmp_path):
    path, run = residual
    run.save(tmp_path / "residual.tunebook")
    networks.assert_right(
        on_device(tuner.load(tmp_path / "residual.tunebook")), path, {"image": IMAGE}
    )


def test_wrong_device_arrays_are_explained(residual, context):
    _, run = residual
    with pytest.raises(ArgumentError, match="must have dtype float32, not float64"):
        run({"image": gpuarray.to_gpu(IMAGE.astype("float64"))})
    with pytest.raises(ArgumentError, match="must have shape"):
        run({"image": gpuarray.to_gpu(IMAGE[0])})
    image = gpuarray.to_gpu(IMAGE)
    with pytest.raises(ArgumentError, match="overlaps input 'image'"):
        run({"image": image}, out={"logits": image.ravel()[:10].reshape(2, 5)})


def test_a_session_keeps_its_cache_on_the_device_and_survives_a_bad_token():
    model = decoders.decoder()
    session = on_device(tuner.compile(tuner.load_onnx(model), "cuda").session())
    peer = decoders.by_hand(model)
    for inputs in decoders.tokens(1, [3, 1, 130, 1]):
        with pytest.raises(ArgumentError, match="out of range"):
            session({"ids": np.array([[50]])})
        np.testing.assert_allclose(session(inputs)["logits"], peer(inputs)["logits"], atol=1e-4)
    calls = calls_of(lambda: session({"ids": np.array([[1]])}))
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], calls["cuGraphCreate"]) == (1, 0, 0)

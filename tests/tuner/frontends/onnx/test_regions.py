"""RoiAlign against ONNX Runtime, with boxes that are tiny, or lie partly or wholly outside."""

import numpy as np
import onnxruntime
import pytest

import tuner
from tests.tuner.frontends.onnx.networks import floats, save

MODES = "output_half_pixel", "half_pixel"


def case(folder, aligned, count, samples=2):
    text = f"""net (float[2, channels, 9, width] x, float[n, 4] boxes, int64[n] images) => (y) {{
        y = RoiAlign <output_height = 3, output_width = 2, spatial_scale = 0.5,
            sampling_ratio = {samples}, coordinate_transformation_mode = "{MODES[aligned]}">
            (x, boxes, images)
    }}"""
    rng = np.random.default_rng(count)
    corners, sides = rng.uniform(-9, 26, (count, 2)), rng.uniform(0, 4, (count, 2)) ** 2
    boxes = np.hstack([corners, corners + sides]).astype("float32")
    feeds = {"x": floats(2, 19, 9, 11), "boxes": boxes, "images": rng.integers(0, 2, count)}
    return save(folder / "regions.onnx", text), feeds


@pytest.mark.parametrize(("aligned", "samples"), [(False, 2), (True, 1)])
def test_it_gives_what_onnx_runtime_does(aligned, samples, tmp_path):
    path, feeds = case(tmp_path, aligned, 60, samples)
    run = tuner.compile(tuner.load_onnx(path))
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(run(feeds)["y"], expected, atol=2e-5)
    assert run(case(tmp_path, aligned, 0)[1])["y"].shape == (0, 19, 3, 2)


def test_torchvisions_operator_is_compiled_to_the_same(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
    library = torch.library.Library("torchvision", "FRAGMENT")
    if not hasattr(torch.ops.torchvision, "roi_align"):  # Then it has only a shape, and no code.
        library.define(
            "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
            "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
        )
        shape = lambda x, rois, _, h, w, *__: x.new_empty(len(rois), x.shape[1], h, w)  # noqa: E731
        library.impl("roi_align", shape, "Meta")
    path, feeds = case(tmp_path, True, 20)
    rois = np.hstack([feeds["images"][:, None], feeds["boxes"]], dtype="float32")
    pooled = torch.compile(
        lambda x, rois: torch.ops.torchvision.roi_align(x, rois, 0.5, 3, 2, 2, True),
        backend="tunebook",
    )(torch.from_numpy(feeds["x"]), torch.from_numpy(rois))
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(pooled, expected, atol=2e-5)

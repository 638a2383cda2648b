"""A spec has the hash of the same layer of a model, so tuning one serves the other."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tuner
from registry import Workload

QUERIES_AND_KEYS = "attention(f32[2,4,6,8], f32[2,4,6,8]"
LAYERS = {
    "layer_norm(f32[2,5,8], const.f32[8], const.f32[8])": ("LayerNormalization", {}),
    "layer_norm(f32[1,n,8], const.f32[8], const.f32[8])": ("LayerNormalization", {}),
    "layer_norm(f32[1,8], const.f32[8], const.f32[8], eps=1e-12)": (
        "LayerNormalization",
        {"epsilon": 1e-12},
    ),
    "layer_norm(f32[2,5,8], const.f32[5,8], const.f32[5,8])": ("LayerNormalization", {"axis": 1}),
    "rms_norm(f32[2,5,8], const.f32[8])": ("RMSNormalization", {}),
    "rms_norm(f64[n,8], const.f64[8])": ("RMSNormalization", {}),
    f"{QUERIES_AND_KEYS}, f32[2,4,6,8])": ("Attention", {}),
    f"{QUERIES_AND_KEYS}, f32[2,4,6,8], causal=True)": ("Attention", {"is_causal": 1}),
    # A model's layer takes the mask before the values, and the order of inputs is in the hash.
    f"{QUERIES_AND_KEYS}, mask=f32[6,6], v=f32[2,4,6,8])": ("Attention", {}),
    f"{QUERIES_AND_KEYS}, mask=f32[2,1,6,6], v=f32[2,4,6,8], causal=True, scale=0.5)": (
        "Attention",
        {"is_causal": 1, "scale": 0.5},
    ),
    "attention(f32[1,4,n,8], f32[1,4,n,8], mask=f32[1,1,n,n], v=f32[1,4,n,8])": ("Attention", {}),
}


def model_of(workload, op, attributes, path):
    """One node, which reads the inputs of `workload`."""
    inputs, weights = [], []
    for x in workload.inputs:
        if x.constant:
            weights.append(numpy_helper.from_array(np.full(x.shape, 2, x.dtype), x.name))
        else:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
            shape = [n if isinstance(n, int) else str(n) for n in x.shape]
            inputs.append(helper.make_tensor_value_info(x.name, kind, shape))
    names = [x.name for x in workload.inputs]
    node = helper.make_node(op, [*names[:2], *names[:1:-1]] if op == "Attention" else names, ["y"])
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="y")], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), path)
    return tuner.load_onnx(path)


@pytest.mark.parametrize("spec", LAYERS)
def test_a_spec_has_the_hash_of_the_models_layer(spec, tmp_path):
    workload = Workload.parse(spec)
    (layer,) = model_of(workload, *LAYERS[spec], tmp_path / "model.onnx").layers
    assert layer.workload.hash == workload.hash, f"{layer.workload}\n{workload}"

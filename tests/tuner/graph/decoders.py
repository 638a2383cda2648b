"""A small decoder with grouped heads and a cache, and ONNX Runtime driving such models by hand."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

PAIRS = {f"past_key_values.{part}": f"present.{part}" for part in ("key", "value")}


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def decoder():
    text = """net (int64[b, n] ids, float[b, 2, t, 16] "past_key_values.key",
                   float[b, 2, t, 16] "past_key_values.value")
                  => (logits, "present.key", "present.value")
        <int64[4] four = {0, 0, 4, 16}, int64[4] two = {0, 0, 2, 16}, int64[3] flat = {0, 0, 64},
         int64[1] axis = {2}, int64[5] twice = {1, 1, 2, 1, 1}, int64[4] heads = {0, 4, -1, 16}> {
        x = Gather(table, ids)
        q0 = MatMul(x, wq)
        k0 = MatMul(x, wk)
        v0 = MatMul(x, wv)
        q1 = Reshape(q0, four)
        k1 = Reshape(k0, two)
        v1 = Reshape(v0, two)
        q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k = Transpose<perm = [0, 2, 1, 3]>(k1)
        v = Transpose<perm = [0, 2, 1, 3]>(v1)
        "present.key" = Concat<axis = 2>("past_key_values.key", k)
        "present.value" = Concat<axis = 2>("past_key_values.value", v)
        k2 = Unsqueeze("present.key", axis)
        v2 = Unsqueeze("present.value", axis)
        k3 = Expand(k2, twice)
        v3 = Expand(v2, twice)
        keys = Reshape(k3, heads)
        values = Reshape(v3, heads)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(q, turned)
        p = Softmax(scores)
        mixed = MatMul(p, values)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(rows, flat)
        logits = MatMul(joined, wo)
    }"""
    shapes = {"table": (50, 64), "wq": (64, 64), "wk": (64, 32), "wv": (64, 32), "wo": (64, 50)}
    weights = {
        n: np.sin(np.arange(a * b) ** 2 + a).reshape(a, b) / 3 for n, (a, b) in shapes.items()
    }
    return parsed(text, **{name: x.astype(np.float32) for name, x in weights.items()})


def tokens(batch, lengths):
    rng = np.random.default_rng(0)
    return [{"ids": rng.integers(0, 50, (batch, length))} for length in lengths]


def by_hand(model, batch=1, state=None, pairs=PAIRS):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    peer = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    state = dict(state or dict.fromkeys(pairs, np.zeros((batch, 2, 0, 16), np.float32)))

    def step(inputs):
        names = [output.name for output in peer.get_outputs()]
        results = dict(zip(names, peer.run(None, inputs | state), strict=True))
        state.update({past: results.pop(present) for past, present in pairs.items()})
        return results

    return step

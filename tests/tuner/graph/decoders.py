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


_SHAPES = """<int64[4] heads = {0, 0, 2, 16}, int64[3] flat = {0, 0, 32}, int64[2] middle = {1, 2},
    float half = {0.5}, float one = {1}, float far = {-1e9}, int64 zero = {0}, int64 third = {2}>"""
_CACHES = [f"{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
_OUTPUTS = "float[b, n, 50] logits" + "".join(
    f', float[b, 2, ?, 16] "present.{x}"' for x in _CACHES
)
_INPUTS = "int64[b, n] input_ids, int64[b, s] encoder_attention_mask"
_PASTS = "".join(
    f', float[b, 2, {"s" if "enc" in x else "t"}, 16] "past_key_values.{x}"' for x in _CACHES
)
_STATES = ", float[b, s, 32] encoder_hidden_states"


def _heads(name, x, weight):
    return f"""{weight}0 = MatMul({x}, {weight})
        {weight}1 = Reshape({weight}0, heads)
        {name} = Transpose<perm = [0, 2, 1, 3]>({weight}1)\n"""


def _attending(y, x, weight, keys, values, mask=""):
    return f"""{_heads(f"{y}q", x, weight)}
        {y}t = Transpose<perm = [0, 1, 3, 2]>({keys})
        {y}k = Mul({y}t, half)
        {y}s = MatMul({y}q, {y}k)
        {y}m = {f"Add({y}s, {mask})" if mask else f"Identity({y}s)"}
        {y}p = Softmax({y}m)
        {y}v = MatMul({y}p, {values})
        {y}r = Transpose<perm = [0, 2, 1, 3]>({y}v)
        {y}j = Reshape({y}r, flat)
        {y} = Add({y}j, {x})\n"""


def _phase(is_later, extra=""):
    """The nodes of a decoder that attends to itself, and then to an encoder."""
    text, crossed = "x = Gather(table, input_ids)\n", []
    for part in ("key", "value"):
        own, theirs = f'"present.decoder.{part}"', f'"present.encoder.{part}"'
        if is_later:
            text += _heads(part, "x", f"own_{part}")
            text += f'{own} = Concat<axis = 2>("past_key_values.decoder.{part}", {part})\n'
        else:
            text += _heads(own, "x", f"own_{part}")
            text += _heads(theirs, "encoder_hidden_states", f"their_{part}")
        crossed.append(f'"past_key_values.encoder.{part}"' if is_later else theirs)
    return f"""{text}
        shown = Cast<to = 1>(encoder_attention_mask)
        hidden = Sub(one, shown)
        low = Mul(hidden, far)
        mask = Unsqueeze(low, middle)
        {_attending("y", "x", "wq", '"present.decoder.key"', '"present.decoder.value"')}
        {_attending("z", "y", "wc", *crossed, "mask")}
        {extra or "last = Identity(z)"}
        logits = MatMul(last, wo)\n"""


def _with_weights(text):
    shapes = dict.fromkeys(
        ["own_key", "own_value", "their_key", "their_value", "wq", "wc"], (32, 32)
    )
    shapes |= {"table": (50, 32), "wo": (32, 50)}
    rng = np.random.default_rng(0)
    return parsed(text, **{n: rng.standard_normal(x, "f") / 4 for n, x in shapes.items()})


def merged_decoder(extra=""):
    """As Optimum merges one. `extra` makes `last` of `z` at later calls."""
    dummies = "".join(
        f'"present.encoder.{x}" = Constant<value = float[0, 2, 1, 16] {{}}>()\n'
        for x in ("key", "value")
    )
    names = "logits" + "".join(f', "present.{x}"' for x in _CACHES)
    return _with_weights(f"""net ({_INPUTS}{_STATES}{_PASTS}, bool[1] use_cache_branch)
        => ({_OUTPUTS}) {_SHAPES} {{
        {names} = If<then_branch = later () => ({_OUTPUTS}) {{ {_phase(True, extra)}{dummies} }},
                     else_branch = first () => ({_OUTPUTS}) {{ {_phase(False)} }}>(use_cache_branch)
    }}""")


def unmerged_decoder():
    own = _OUTPUTS.partition(', float[b, 2, ?, 16] "present.encoder')[0]
    return (
        _with_weights(f"net ({_INPUTS}{_STATES}) => ({_OUTPUTS}) {_SHAPES} {{ {_phase(False)} }}"),
        _with_weights(f"net ({_INPUTS}{_PASTS}) => ({own}) {_SHAPES} {{ {_phase(True)} }}"),
    )

"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tuner
from tuner.frontends.onnx.operators import supported

RNG = np.random.default_rng(0)


class Given(np.ndarray):
    """An input of the model. Any other array is a constant."""


def f(*shape):
    return RNG.standard_normal(shape, np.float32)


def q(*shape, dtype="uint8"):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def x(array):
    return np.asarray(array).view(Given)


def by(scale, zero, dtype="uint8"):
    return [np.float32(scale), np.array(zero, dtype)]


def triple(*shape):
    return [x(q(*shape)), *by(0.03, 120)]


def i32(*values):
    return np.array(values, "int32")


# Weights of seven bits: without VNNI, ONNX Runtime's own sums saturate.
W, OUT, TURNS = q(24, 10, dtype="int8") // 2, by(0.05, 110), [f(16, 8), f(16, 8)]
HEADS = {"num_heads": 4, "kv_num_heads": 2}
FOUR = {"K": 72, "N": 10, "bits": 4, "block_size": 32}
PAST = [x(f(2, 2, 5, 16)), x(f(2, 2, 5, 16))]
PADDING = i32([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
ONE_WAY = {"num_heads": 2, "unidirectional": 1}
ROWS = x([[0, 6, -1], [-7, 7, -8]])  # Of seven, so the last two are out of range.


def grouped(length, past, *later, keys=None, cache=f):
    """The inputs of `GroupQueryAttention`, with those from the eighth on."""
    keys = length if keys is None else keys
    new = [x(f(2, length, 64)), x(f(2, keys, 32)), x(f(2, keys, 32))]
    old = [x(cache(2, 2, past, 16)) for _ in "kv"]
    return [*new, *old, x(i32(1, 1) * (past + keys - 1)), x(np.int32(past + keys)), *later]


def signed(*shape):
    return q(*shape, dtype="int8")


# An operator, its inputs, its attributes, and the outputs to compare.
CASES = [
    ("Gelu", [x(f(3, 9))], {}, [0]),
    ("BiasGelu", [x(f(3, 9)), f(9)], {}, [0]),
    ("FastGelu", [x(f(3, 9)), f(9)], {}, [0]),
    ("QuickGelu", [x(f(3, 9))], {"alpha": 1.5}, [0]),
    (".SimplifiedLayerNormalization", [x(f(2, 3, 8)), f(8)], {"epsilon": 0.1}, [0, 1]),
    ("SkipLayerNormalization", [x(f(2, 3, 8)), x(f(2, 3, 8)), f(8), f(8), f(8)], {}, [0, 3]),
    ("SkipSimplifiedLayerNormalization", [x(f(2, 3, 8)), x(f(2, 3, 8)), f(8), f(8)], {}, [0, 3]),
    (
        "EmbedLayerNormalization",
        [x(PADDING * 3), x(PADDING), f(4, 8), f(9, 8), f(2, 8), f(8), f(8), x(PADDING)],
        {"mask_index_type": 1},
        [0, 1],
    ),
    (
        "EmbedLayerNormalization",
        [x(PADDING * 3), None, f(4, 8), f(9, 8), None, f(8), f(8), None, x(PADDING[1:] * 8)],
        {},
        [0, 1, 2],
    ),
    ("RotaryEmbedding", [x(f(2, 3, 32)), x([[0, 1, 2], [5, 7, 9]]), *TURNS], {}, [0]),
    ("RotaryEmbedding", [x(f(2, 2, 3, 16)), x([4]), *TURNS], {"interleaved": 1}, [0]),
    ("Attention", [x(f(2, 5, 8)), f(8, 24), f(24), x(PADDING)], {"num_heads": 2}, [0]),
    ("Attention", [x(f(2, 5, 8)), f(8, 24), f(24), None, None, x(f(2, 1, 5, 5))], ONE_WAY, [0]),
    (
        "Attention",
        [x(f(2, 5, 8)), f(8, 28), f(28), x(i32(5, 3))],
        {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 12], "unidirectional": 1},
        [0],
    ),
    (
        "MultiHeadAttention",
        [x(f(2, 3, 8)), x(f(2, 5, 8)), x(f(2, 5, 12)), f(28), x(PADDING), x(f(1, 2, 3, 5))],
        {"num_heads": 2},
        [0],
    ),
    (
        "MultiHeadAttention",
        [*(x(f(2, 3, 32)) for _ in "qkv"), None, None, None, *PAST],
        {"num_heads": 2, "unidirectional": 1},
        [0, 1, 2],
    ),
    (
        "GroupQueryAttention",
        [
            x(f(2, 1, 64)),
            x(f(2, 1, 32)),
            x(f(2, 1, 32)),
            *PAST,
            x(i32(5, 5)),
            x(np.int32(6)),
            *TURNS,
        ],
        {**HEADS, "do_rotary": 1},
        [0, 1, 2],
    ),
    (
        "GroupQueryAttention",
        [x(f(1, 7, 128)), None, None, None, None, x(i32(6)), x(np.int32(7))],
        {**HEADS, "local_window_size": 3, "softcap": 2.0},
        [0, 1, 2],
    ),
    ("GroupQueryAttention", grouped(4, 0), HEADS | {"causal": 0}, [0, 1, 2]),
    ("GroupQueryAttention", grouped(1, 4, keys=0), HEADS, [0, 1, 2]),
    (
        "GroupQueryAttention",
        grouped(3, 0, *TURNS, x([[5, 0, 0], [2, 9, 1]]), x(f(1, 4, 3, 3))),
        HEADS | {"do_rotary": 1},
        [0, 1, 2],
    ),
    (
        "GroupQueryAttention",
        grouped(1, 4, *TURNS, x([[5], [2]])),
        HEADS | {"do_rotary": 1, "rotary_interleaved": 1},
        [0, 1, 2],
    ),
    *(
        (
            "GroupQueryAttention",
            grouped(1, 4, *[None] * 5, *(abs(f(2, *shape)) / 30), cache=signed),
            HEADS | {"kv_cache_bit_width": 8, "k_quant_type": kind, "v_quant_type": kind},
            [0, 1, 2],
        )
        for kind, shape in (("PER_TENSOR", [1]), ("PER_CHANNEL", [1, 2, 1, 16]))
    ),
    ("MultiHeadAttention", [x(f(2, 3, 8)), x(f(2, 5, 8)), x(f(2, 5, 8))], ONE_WAY, [0]),
    ("MultiHeadAttention", [x(f(2, 5, 8)), x(f(2, 3, 8)), x(f(2, 3, 8))], ONE_WAY, [0]),
    ("GatherBlockQuantized", [q(7, 24), ROWS, f(7, 3)], {"block_size": 16}, [0]),
    ("GatherBlockQuantized", [q(7, 24), ROWS, f(7, 3), q(7, 2)], {"block_size": 16}, [0]),
    (
        "GatherBlockQuantized",
        [q(7, 40), ROWS, f(7, 2), q(7, 2)],
        {"bits": 8, "block_size": 32},
        [0],
    ),
    (
        "MatMulNBits",
        [x(f(3, 1024)), q(3, 2, 256), f(6)],
        {"K": 1024, "N": 3, "block_size": 512, "accuracy_level": 4},
        [0],
    ),
    ("MatMulNBits", [x(f(2, 3, 72)), q(10, 3, 16), f(30)], FOUR, [0]),
    ("MatMulNBits", [x(f(1, 72)), q(10, 3, 16), f(30), q(20), None, f(10)], FOUR, [0]),
    ("MatMulNBits", [x(f(5, 72)), q(10, 3, 32), f(30), q(30)], FOUR | {"bits": 8}, [0]),
    ("MatMulNBits", [x(f(5, 72)), q(10, 3, 16), f(30), q(20)], FOUR | {"accuracy_level": 4}, [0]),
    ("DynamicQuantizeMatMul", [x(f(2, 3, 24)), W, f(10), q(10, dtype="int8"), f(10)], {}, [0]),
    (
        "MatMulIntegerToFloat",
        [x(q(3, 24)), q(24, 10), x(np.float32([0.1])), f(10), x(np.uint8([7])), q(10), f(10)],
        {},
        [0],
    ),
    ("QuantizeLinear", [x(f(3, 9)), *OUT], {}, [0]),
    ("DequantizeLinear", triple(3, 9), {}, [0]),
    ("QGemm", [*triple(3, 24), W, *by(0.004, 0, "int8"), i32(*range(10)) * 99, *OUT], {}, [0]),
    ("QGemm", [*triple(3, 24), W.T, *by(0.004, 3, "int8")], {"transB": 1, "alpha": 2.0}, [0]),
    ("QLinearAdd", [*triple(3, 9), *triple(9), *OUT], {}, [0]),
    ("QLinearMul", [*triple(3, 9), *triple(9), *OUT], {}, [0]),
    ("QLinearSigmoid", [*triple(3, 9), *by(1 / 256, 0)], {}, [0]),
    ("QLinearLeakyRelu", [*triple(3, 9), *OUT], {"alpha": 0.2}, [0]),
    ("QLinearSoftmax", [*triple(3, 9), *by(1 / 256, 0)], {"opset": 13, "axis": -1}, [0]),
    ("QLinearConcat", [*OUT, *triple(3, 9), *triple(3, 2)], {"axis": 1}, [0]),
    ("QLinearGlobalAveragePool", [*triple(1, 3, 4, 5), *by(0.01, 120)], {}, [0]),
    ("QLinearAveragePool", [*triple(1, 3, 6, 5), *OUT], {"kernel_shape": [3, 2]}, [0]),
]


def one_node(op, inputs, attributes, outputs):
    names = ["" if array is None else f"in{n}" for n, array in enumerate(inputs)]
    named = {name: array for name, array in zip(names, inputs, strict=True) if name}
    feeds = {name: np.asarray(array) for name, array in named.items() if isinstance(array, Given)}
    results = [f"out{n}" if n in outputs else "" for n in range(max(outputs) + 1)]
    domain = "" if op.startswith(".") else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op.strip("."), names, results, domain=domain, **attributes)],
        "net",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(np.asarray(a), n) for n, a in named.items() if n not in feeds],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString(), feeds


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
@pytest.mark.sampled
def test_against_onnx_runtime(case):
    model, feeds = one_node(*case)
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    results = tuner.compile(tuner.load_onnx(model))(feeds).values()
    rounds = case[2].get("accuracy_level") == 4
    for result, want in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (want.dtype, want.shape)
        step = np.abs(want).max() * (2e-2 if rounds else 1e-4) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(result.astype("f"), want, 0, step + (want.dtype == "uint8"))
        assert want.dtype != "uint8" or (result == want).mean() > 0.9


def test_each_has_a_case():
    covered = {f"com.microsoft.{case[0]}" for case in CASES}
    assert {op for op in supported() if "." in op} <= covered

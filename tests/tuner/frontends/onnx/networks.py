"""Small ONNX files, written in ONNX's text syntax, and what its reference makes of them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tuner


def save(path, text, *, opset=18, weights=None, **options):
    """`weights` maps names to arrays, or to shapes for random ones."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    rng = np.random.default_rng(0)
    for name, given in (weights or {}).items():
        array = rng.normal(0, 0.2, given).astype("float32") if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path, **options)
    return path


def assert_right(run, path, inputs):
    results, reference = run(inputs), ReferenceEvaluator(onnx.load(path))
    assert list(results) == reference.output_names
    for result, expected in zip(results.values(), reference.run(None, inputs), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, strict=True)


def agreeing(path):
    """A function that checks a call against ONNX Runtime's. Its `run` is the compiled model."""
    import onnxruntime

    run, peer = tuner.compile(tuner.load_onnx(path)), onnxruntime.InferenceSession(path)

    def check(**inputs):
        for result, expected in zip(run(inputs).values(), peer.run(None, inputs), strict=True):
            pairs = (
                zip(result, expected, strict=True)
                if isinstance(result, list)
                else [(result, expected)]
            )
            for ours, theirs in pairs:
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)

    check.run = run
    return check


def floats(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def residual(path, **options):
    """A stem, a pool, two equal residual blocks with batch norm, and a classifier."""
    block = """
        a{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, w{n})
        b{n} = BatchNormalization (a{n}, scale, shift, mean, variance)
        c{n} = Add (b{n}, x{n})
        x{m} = Relu (c{n})"""
    text = f"""net (float[batch, 3, 8, 8] image) => (float[batch, 5] logits) {{
        stem = Conv <pads = [1, 1, 1, 1]> (image, w)
        x0 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (stem)
        {block.format(n=0, m=1)} {block.format(n=1, m=2)}
        pooled = GlobalAveragePool (x2)
        flat = Flatten (pooled)
        logits = Gemm <transB = 1> (flat, head, bias)
    }}"""
    weights = {"w": (24, 3, 3, 3), "w0": (24, 24, 3, 3), "w1": (24, 24, 3, 3)}
    weights |= {"head": (5, 24), "bias": (5,), **dict.fromkeys(("scale", "shift", "mean"), (24,))}
    weights["variance"] = np.linspace(0.5, 2, 24, dtype="float32")
    return save(path, text, weights=weights, **options)


def encoder(path):
    """One attention block as older exporters write it, with its shapes computed by nodes."""
    heads = """
        {x}0 = MatMul (x, w{x})
        {x}1 = Add (b{x}, {x}0)
        {x}2 = Reshape ({x}1, split)
        {x} = Transpose <perm = {order}> ({x}2)"""
    text = f"""net (int64[batch, length] ids, int64[rows, columns] mask) => (float[b, l, 16] y) {{
        sizes = Shape (ids)
        length = Slice (sizes, one, two)
        used = Slice (places, zero, length)
        words = Gather (table, ids)
        x = Add (words, used)
        split = Concat <axis = 0> (sizes, per_head)
        {heads.format(x="q", order=[0, 2, 1, 3])}
        {heads.format(x="k", order=[0, 2, 3, 1])}
        {heads.format(x="v", order=[0, 2, 1, 3])}
        off = Equal (mask, zero)
        penalty = Where (off, far, none)
        wide = Unsqueeze (penalty, middle)
        products = MatMul (q, k)
        scores = Add (products, wide)
        shares = Softmax (scores)
        mixed = MatMul (shares, v)
        moved = Transpose <perm = [0, 2, 1, 3]> (mixed)
        shape = Shape (x)
        joined = Reshape (moved, shape)
        out = MatMul (joined, wo)
        total = Add (out, x)
        y = LayerNormalization (total, bq, bk)
    }}"""
    weights = {"table": (30, 16), "places": (20, 16), "per_head": [2, 8], "middle": [1, 2]}
    weights |= {f"w{x}": (16, 16) for x in "qkvo"} | {f"b{x}": (16,) for x in "qkv"}
    weights |= {"zero": [0], "one": [1], "two": [2], "far": np.float32(-1e9), "none": np.float32(0)}
    return save(path, text, weights=weights)


def sentence(batch, length):
    ids = np.random.default_rng(2).integers(0, 30, (batch, length))
    return {
        "ids": ids,
        "mask": (np.arange(length) <= np.arange(batch)[:, None] + 3).astype("int64"),
    }

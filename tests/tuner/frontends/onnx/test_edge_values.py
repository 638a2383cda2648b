"""Every elementwise and reducing operator, in every type, at the values where formulas break.

The expected values come from each operator's definition, in float64 or in Python's integers.
"""

import itertools
import math
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tuner
from tuner.frontends.onnx.operators import reductions
from tuner.graph.operators.base import IN_ONNX
from tuner.graph.operators.elementwise import Elementwise

DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
erf = np.vectorize(math.erf, otypes=["float64"])


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        info = np.iinfo(dtype)
        near = [
            info.min,
            info.min + 1,
            -100,
            -7,
            -2,
            -1,
            0,
            1,
            2,
            3,
            7,
            31,
            100,
            info.max - 1,
            info.max,
        ]
        return np.array(sorted({n for n in near if n >= info.min}), dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-20, 1e-5, 0.5, 1, 1.5, 2, 2.5, 3, math.pi]
    sizes += [20, 41, 95, 720, 2**24 + 2, 1e17, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes)), np.nan], dtype)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def whole_power(a, b):
    if abs(a) == 1:
        return a ** (b % 2)
    if a == 0:
        return None if b < 0 else int(b == 0)
    return 0 if b < 0 else a**b if b < 64 and abs(a**b) < 2**31 else None


def single(value):
    return float(np.float32(value))


# On floats, the definition. On integers the same, unless there is a second; None is undefined.
ELEMENTWISE = {
    "Abs": [abs],
    "Acos": [np.arccos],
    "Acosh": [np.arccosh],
    "Add": [lambda a, b: a + b],
    "And": [np.logical_and],
    "Asin": [np.arcsin],
    "Asinh": [np.arcsinh],
    "Atan": [np.arctan],
    "Atanh": [np.arctanh],
    "BitShift left": [lambda a, b: a << b if 0 <= b < 64 else 0],
    "Ceil": [np.ceil],
    "Celu": [lambda x: np.where(x < 0, np.expm1(x), x)],
    "Clip": [lambda x, a, b: np.minimum(np.maximum(x, a), b), lambda x, a, b: min(max(x, a), b)],
    "Cos": [np.cos],
    "Cosh": [np.cosh],
    "Div": [np.divide, lambda a, b: truncated(a, b) if b else None],
    "Elu": [lambda x: np.where(x < 0, np.expm1(x), x)],
    "Equal": [np.equal],
    "Erf": [erf],
    "Exp": [np.exp],
    "Expm1": [np.expm1],
    "Floor": [np.floor],
    "Gelu": [lambda x: x * 0.5 * (1 + erf(x / math.sqrt(2)))],
    "Gelu tanh": [lambda x: x * 0.5 * (1 + np.tanh((x + 0.044715 * x**3) * (2 / math.pi) ** 0.5))],
    "Greater": [np.greater],
    "GreaterOrEqual": [np.greater_equal],
    "HardSigmoid": [lambda x: np.clip(x * single(0.2) + 0.5, 0, 1)],
    "HardSwish": [lambda x: x * np.clip(x / 6 + 0.5, 0, 1)],
    "IsInf": [np.isinf],
    "IsNaN": [np.isnan],
    "LeakyRelu": [lambda x: np.where(x < 0, x * single(0.01), x)],
    "Less": [np.less],
    "LessOrEqual": [np.less_equal],
    "Log": [np.log],
    "Log1p": [np.log1p],
    "Max": [np.maximum, max],
    "Mean": [lambda a, b: (a + b) / 2],
    "Min": [np.minimum, min],
    "Mish": [lambda x: x * np.tanh(np.logaddexp(0, x))],
    "Mod": [np.mod, lambda a, b: a % b if b else None],
    "Mod fmod": [np.fmod, lambda a, b: a - truncated(a, b) * b if b else None],
    "Mul": [lambda a, b: a * b],
    "Neg": [lambda x: -x],
    "Not": [np.logical_not],
    "Or": [np.logical_or],
    "PRelu": [lambda x, a: np.where(x < 0, x * a, x), lambda x, a: x * a if x < 0 else x],
    "Pow": [np.power, whole_power],
    "Reciprocal": [lambda x: 1 / x],
    "Relu": [lambda x: np.maximum(x, 0)],
    "Round": [np.rint],
    "Selu": [lambda x: single(1.0507010) * np.where(x < 0, single(1.6732632) * np.expm1(x), x)],
    "Sigmoid": [sigmoid],
    "Sign": [np.sign],
    "Sin": [np.sin],
    "Sinh": [np.sinh],
    "Softplus": [lambda x: np.logaddexp(0, x)],
    "Softsign": [lambda x: x / (1 + abs(x))],
    "Sqrt": [np.sqrt],
    "Sub": [lambda a, b: a - b],
    "Sum": [lambda a, b: a + b],
    "Swish": [lambda x: x * sigmoid(x)],
    "Tan": [np.tan],
    "Tanh": [np.tanh],
    "Xor": [np.logical_xor],
}
ATTRIBUTES = {"tanh": {"approximate": "tanh"}, "fmod": {"fmod": 1}, "left": {"direction": "LEFT"}}
# Their definitions subtract nearly equal numbers, so these hold only relative to 1.
CANCELLING = {"Gelu", "HardSigmoid", "HardSwish", "LogSoftmax", "ReduceLogSumExp"}


def log_sum_exp(x):
    top = x.max(initial=-np.inf)
    return top if not np.isfinite(top) else top + np.log(np.exp(x - top).sum())


def shifted(x):
    return x - x.max(initial=-np.inf)


def whole_mean(x):
    return truncated(sum(x), len(x)) if x else None


# Of one row: an array of floats, or a list of integers.
REDUCING = {
    "ArgMax": [np.argmax],
    "ArgMin": [np.argmin],
    "CumSum": [np.cumsum, lambda x: list(itertools.accumulate(x))],
    "LogSoftmax": [lambda x: shifted(x) - np.log(np.exp(shifted(x)).sum())],
    "ReduceL1": [lambda x: abs(x).sum(), lambda x: sum(map(abs, x))],
    "ReduceL2": [lambda x: np.sqrt((x * x).sum()), lambda x: math.isqrt(sum(n * n for n in x))],
    "ReduceLogSumExp": [log_sum_exp, lambda x: int(log_sum_exp(np.float64(x))) if x else None],
    "ReduceMax": [lambda x: x.max(initial=-np.inf), lambda x: max(x, default=None)],
    "ReduceMean": [lambda x: x.sum() / np.float64(len(x)), whole_mean],
    "ReduceMin": [lambda x: x.min(initial=np.inf), lambda x: min(x, default=None)],
    "ReduceSum": [np.sum, sum],
    "ReduceSumSquare": [lambda x: (x * x).sum(), lambda x: sum(n * n for n in x)],
    "Softmax": [lambda x: np.exp(shifted(x)) / np.exp(shifted(x)).sum()],
}
# On integers these pass through float64, by definition, and so neither wrap nor keep 64 bits.
REAL = {"ReduceL2", "ReduceLogSumExp"}


def types_of(op):
    schema = onnx.defs.get_schema(op.split()[0])
    allowed = schema.inputs[-1 if op == "Where" else 0].types
    names = {"float32": "float", "float64": "double"}
    return [dtype for dtype in DTYPES if f"tensor({names.get(dtype, dtype)})" in allowed]


def run(path, op, operands, fixed=(), **attributes):
    """The operands at the positions `fixed` are constants of the model."""
    names = [f"x{n}" for n in range(len(operands))]
    given = {
        name: x for n, (name, x) in enumerate(zip(names, operands, strict=True)) if n not in fixed
    }
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], **attributes)],
        "edges",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.asarray(operands[n]), names[n]) for n in fixed],
    )
    onnx.save(helper.make_model(graph), path / "m.onnx")
    return tuner.compile(tuner.load_onnx(path / "m.onnx"))(given)["y"]


def assert_reals(got, wanted, dtype, op, operands, unsure=False):
    info = np.finfo(dtype)
    assert (got.dtype, got.shape) == (np.dtype(dtype), wanted.shape)
    # Constants of a definition are float32, and a power multiplies its logarithm's error.
    relative = {"Selu": 1e-6, "Pow": max(4 * info.eps, 1e-12)}.get(op, 16 * info.eps)
    scale = np.maximum(abs(wanted), op in CANCELLING)
    # What passes through a number below the least normal one keeps few digits.
    floor = info.tiny * (100 if op in ("Sigmoid", "Swish", "Mish") else 2 * relative)
    right = (abs(got - wanted) <= relative * scale + floor) & np.isfinite(wanted)
    right |= (got == wanted.astype(dtype)) | (np.isnan(got) & np.isnan(wanted)) | unsure
    wrong = [
        (*(x[at] for x in operands), got[at], wanted[at])
        for at in zip(*np.where(~right), strict=True)
    ]
    assert not wrong, wrong[:5]


def assert_wholes(got, wanted, dtype):
    assert got.dtype == dtype
    span = 2 if dtype == "bool" else 1 << 8 * got.itemsize
    pairs = zip(got.ravel().tolist(), wanted, strict=True)
    assert [(a, b) for a, b in pairs if b is not None and (a - int(b)) % span] == []


def check_elementwise(path, name, operands, fixed):
    (op, *form), definitions = name.split(), ELEMENTWISE[name]
    got = run(path, op, operands, fixed, **(ATTRIBUTES[form[0]] if form else {}))
    operands, dtype = np.broadcast_arrays(*operands), operands[0].dtype.name
    tests = onnx.defs.get_schema(op).outputs[0].types == {"tensor(bool)"}
    if tests:
        np.testing.assert_array_equal(got, definitions[0](*operands), strict=True)
    elif "float" not in dtype:
        rows = zip(*(x.tolist() for x in operands), strict=True)
        assert_wholes(got, list(itertools.starmap(definitions[-1], rows)), dtype)
    else:
        wanted = definitions[0](*(x.astype("float64") for x in operands))
        overflows = op == "Mean" and np.isinf(operands[0] + operands[1])
        assert_reals(got, wanted, dtype, op, operands, overflows)


def quick(cases, long, seed):
    """All of them with --long, and otherwise the first and one more."""
    cases = list(cases)
    return cases if long else [cases[0], *random.Random(seed).sample(cases[1:], len(cases) > 1)]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_no_operator_is_left_out():
    elementwise = {op for op, kind in IN_ONNX.items() if issubclass(kind, Elementwise)}
    assert {name.split()[0] for name in ELEMENTWISE} >= elementwise - {"Where"}
    composed = {op for op in reductions.CONVERTERS if "Normalization" in op}
    composed |= {"Hardmax", "ReduceLogSum", "ReduceProd"}
    assert REDUCING.keys() >= reductions.CONVERTERS.keys() - composed


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.sampled
def test_elementwise(name, long, tmp_path):
    op = name.split()[0]
    count = {"Clip": 3}.get(op, 2 if op in ("Max", "Mean", "Min", "Sum") else None)
    count = count or len(onnx.defs.get_schema(op).inputs)
    for dtype in types_of(name):
        values = edges(dtype)
        pairs = [grid.ravel() for grid in np.meshgrid(*[values] * min(count, 2))]
        cases = [] if op == "Clip" else [(pairs, ()), (pairs, range(count))]
        if count > 1:  # A constant operand is a literal, and may be rewritten.
            ends = [values[len(values) // 3]] * (count - 2)
            cases += [([values, value, *ends], range(1, count)) for value in values]
        for operands, fixed in quick(cases, long, f"{name} {dtype}"):
            if op == "Pow" and fixed == range(1, 2) and abs(operands[1]) == 0.5:
                operands = [np.where(values == 0, 1, abs(values)), operands[1]]  # As a root.
            check_elementwise(tmp_path, name, operands, fixed)


@pytest.mark.parametrize(("base", "exponent"), [*itertools.permutations(types_of("Pow"), 2)])
def test_powers_of_mixed_types(base, exponent, tmp_path):
    whole = "int" in base
    bases = np.array([-3, -1, 1, 2, 4, 7], base) if whole else edges(base)
    x, y = np.meshgrid(bases, np.array([-2, -1, 0, 0.5, 1, 2, 3, 11], "float64").astype(exponent))
    got, wanted = run(tmp_path, "Pow", [x, y]), np.power(x.astype("float64"), y.astype("float64"))
    if whole:
        assert_wholes(got, [None if np.isnan(n) else int(n) for n in wanted.ravel()], base)
    else:
        assert_reals(got, wanted, base, "Pow", [x, y])


@pytest.mark.parametrize("source", DTYPES)
def test_casts_and_choices(source, long, tmp_path):
    x = edges(source)
    for dtype, fixed in quick(itertools.product(DTYPES, [(), (0,)]), long, source):
        got = run(tmp_path, "Cast", [x], fixed, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        defined = np.full(x.shape, True)
        if "float" in source and "int" in dtype:
            defined = (x > np.iinfo(dtype).min - 1.0) & (x < np.iinfo(dtype).max + 1.0)
        np.testing.assert_array_equal(got[defined], x.astype(dtype)[defined], strict=True)
    odd = np.arange(len(x)) % 2 == 1
    chosen = run(tmp_path, "Where", [odd, x, x[::-1].copy()])
    np.testing.assert_array_equal(chosen, np.where(odd, x, x[::-1]), strict=True)


@pytest.mark.parametrize("op", REDUCING)
@pytest.mark.sampled
def test_reducing(op, long, tmp_path):
    for dtype in types_of(op):
        values = edges(dtype)
        pairs = np.array(list(itertools.product(values, repeat=2)))
        rows = [pairs, values[:, None], np.repeat(values[:, None], 19, 1), pairs[:3, :0], pairs[:0]]
        cases = itertools.product(rows[: 3 if "Arg" in op else 5], [False, True])
        for x, folded in quick(cases, long, f"{op} {dtype}"):
            if op.startswith("Reduce") or op == "CumSum":
                axes = np.array(1 if op == "CumSum" else [1])
                got = run(tmp_path, op, [x, axes], (0, 1) if folded else (1,))
            else:
                got = run(tmp_path, op, [x], (0,) * folded, axis=1)
            assert got.shape == (len(x), 1 if op.startswith(("Reduce", "Arg")) else x.shape[1])
            check_rows(op, x, got)


def check_rows(op, x, got):
    dtype, definitions = x.dtype.name, REDUCING[op]
    if "Arg" in op:
        np.testing.assert_array_equal(got[:, 0], definitions[0](x, axis=1), strict=True)
    elif "float" in dtype:
        wanted = np.array([definitions[0](row) for row in x.astype("float64")]).reshape(got.shape)
        # A step of the definition may leave the type's range although the result does not.
        steps = x * x if op in ("ReduceL2", "ReduceSumSquare") else x
        lost = np.isinf(abs(np.where(np.isfinite(x), steps, 0)).sum(1, keepdims=True))
        lost |= (op == "ReduceL2") & (abs(steps).sum(1, keepdims=True) < np.finfo(dtype).tiny)
        rows = np.broadcast_to(x[:, None], (*got.shape, x.shape[1]))
        assert_reals(got, wanted, dtype, op, [rows], lost & ("Max" not in op and "Min" not in op))
    else:
        wanted = list(map(definitions[-1], x.tolist()))
        if op in REAL:
            most = min(np.iinfo(dtype).max, 2**26)
            wanted = [n if n is not None and abs(n) <= most else None for n in wanted]
        flat = list(itertools.chain(*wanted)) if op == "CumSum" else wanted
        assert_wholes(got, flat, dtype)

"""Seeded random ONNX graphs, grown a node at a time on the values that NumPy gives them.

A value is *exact* if every right runtime gives the same bits. Only exact values go on to steps that
magnify a last digit, so any disagreement beyond a small tolerance is somebody's fault.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21
SIZES = (1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 12, 17)
DTYPES = ("float32",) * 6 + ("float64", "int64", "int32", "int32", "uint8", "bool")
FAR = (2**63 - 1, -(2**63), 2**31 - 1, 100, -100)


class Value(NamedTuple):
    name: str
    array: np.ndarray
    exact: bool = True

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def real(self):
        return self.array.dtype.kind == "f"


class Unfit(Exception):
    """This operator does not suit the value in hand."""


def need(condition):
    if not condition:
        raise Unfit


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, rng):
        self.rng, self.dynamic = rng, rng.random() < 0.35
        self.nodes, self.constants, self.inputs, self.declared = [], [], [], {}
        self.sizes = {}
        rank = rng.choice((0, 1, 2, 2, 3, 3, 4, 4, 4, 5))
        shape = [
            0 if rng.random() < 0.01 else rng.choice(SIZES[: 14 - rank * 2 + 2])
            for _ in range(rank)
        ]
        self.values = [self.input(shape, rng.choice(DTYPES))]
        wanted = rng.randint(1, 6)
        for _ in range(60):
            if len(self.values) <= wanted:
                self._grow()
        made = self.values[1:] or [self.add("Identity", self.values[0])]
        self.outputs = [made[-1], *rng.sample(made[:-1], rng.random() < 0.25 and len(made) > 1)]

    def _grow(self):
        x = self.values[-1] if self.rng.random() < 0.8 else self.rng.choice(self.values)
        lists = self.nodes, self.constants, self.inputs
        before = list(map(len, lists))
        try:
            made = self.rng.choice(STEPS)(self, x)
            need(made.array.size < 6000 and made.rank < 7)
            need(not made.real or (abs(made.array) < 1e4).all())
            self.values.append(made)
        except Unfit:
            for items, length in zip(lists, before, strict=True):
                del items[length:]

    def model(self):
        inputs = [
            helper.make_tensor_value_info(x.name, code(x.array.dtype), self.declared[x.name])
            for x in self.inputs
        ]
        outputs = [
            helper.make_tensor_value_info(y.name, code(y.array.dtype), None) for y in self.outputs
        ]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10
        )

    def other_inputs(self):
        """At other sizes, which the graph may well not allow."""
        rng = self.rng
        sizes = {
            name: rng.choice((n, n, 1, n + 1, 2 * n, rng.randint(0, 9)))
            for name, n in self.sizes.items()
        }
        return {
            x.name: self.data([sizes.get(n, n) for n in self.declared[x.name]], x.array.dtype)
            for x in self.inputs
        }

    def data(self, shape, dtype):
        """Eighths, so that sums are exact and ties are common."""
        whole = np.random.default_rng(self.rng.getrandbits(32)).integers(-24, 25, shape)
        kind = np.dtype(dtype).kind
        return np.asarray(
            {"f": whole / 8, "i": whole, "u": whole * 5 + 125, "b": whole > 0}[kind], dtype
        )

    def input(self, shape, dtype):
        value, declared = Value(f"x{len(self.inputs)}", self.data(shape, dtype)), []
        for size in shape:
            name = f"{self.rng.choice('nnm')}{size}"
            dynamic = self.dynamic and self.rng.random() < (0.8 if name in self.sizes else 0.45)
            declared.append(name if dynamic else size)
            self.sizes |= {name: size} if dynamic else {}
        self.inputs.append(value)
        self.declared[value.name] = declared
        return value

    def constant(self, values, dtype="int64"):
        value = Value(f"c{len(self.constants)}", np.asarray(values, dtype))
        self.constants.append(numpy_helper.from_array(value.array, value.name))
        return value

    def operand(self, shape, dtype):
        """A new input or a weight."""
        if self.rng.random() < 0.4:
            return self.input(shape, dtype)
        return self.constant(self.data(shape, dtype), dtype)

    def partner(self, x):
        """Something that broadcasts with `x`."""
        alike = [v for v in self.values if v.shape == x.shape and v.array.dtype == x.array.dtype]
        if self.rng.random() < 0.4:
            return self.rng.choice(alike)
        shape = [
            n if self.rng.random() < 0.7 else 1 for n in x.shape[self.rng.randint(0, x.rank) :]
        ]
        return self.operand(shape, x.array.dtype)

    def axis(self, x):
        need(x.rank)
        return self.rng.randrange(-x.rank, x.rank)

    def add(self, op, *operands, exact=True, results=1, **attributes):
        """Lists are constants of int64, and None is an input that is left out."""
        given = [self.constant(x) if isinstance(x, list) else x for x in operands]
        names = [f"v{len(self.nodes)}_{n}" for n in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in given], names, **attributes)
        try:
            with warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
                arrays = evaluator.run(None, {x.name: x.array for x in given if x})
        except Exception:
            raise Unfit from None
        self.nodes.append(node)
        which = self.rng.randrange(results)
        array = np.asarray(arrays[which])
        exact = array.dtype.kind != "f" or (exact and all(x.exact for x in given if x))
        return Value(names[which], array, exact)


def number(x):
    need(x.array.dtype.name not in ("bool", "uint8"))


def unary(g, x):
    number(x)
    if not x.real or g.rng.random() < 0.4:
        steps = ["Sign", *(["Floor", "Ceil", "Round"] * x.real)] * x.exact
        return g.add(g.rng.choice(["Abs", "Neg", *["Relu"] * x.real, *steps]), x)
    smooth = "Sigmoid Tanh Erf Softplus Softsign Elu Selu HardSigmoid HardSwish LeakyRelu Gelu Mish"
    op = g.rng.choice(
        [*smooth.split(), "Exp", "Sin", "Cos", *["Log", "Sqrt", "Reciprocal"] * x.exact]
    )
    need(x.array.dtype == "float32" or op in ("Exp", "Sin", "Sqrt", "Tanh", "Sigmoid"))
    return g.add(op, x, exact=op in ("Sqrt", "Reciprocal"))


def binary(g, x):
    rng, y = g.rng, g.partner(x)
    a, b = (x, y) if rng.random() < 0.6 else (y, x)
    if x.array.dtype == bool:
        return g.add(rng.choice(["And", "Or", "Xor"]), a, b)
    if rng.random() < 0.25:
        need(x.exact and y.exact)
        test = g.add(rng.choice(["Less", "LessOrEqual", "Greater", "Equal"]), a, b)
        return g.add("Where", test, a, g.partner(x)) if rng.random() < 0.6 else test
    op = rng.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", *["Sum", "PRelu"] * x.real])
    need(op != "PRelu" or x.array.dtype == "float32")
    return g.add(op, *((x, y) if op == "PRelu" else (a, b)))


def quotient(g, x):
    number(x)
    divisor = g.constant(g.rng.choice([3, 7, -5, 2, 41, *[0.3, 255] * x.real]), x.array.dtype)
    op = g.rng.choice(["Div", "Div", "Mod", "Pow", "Clip"])
    if op == "Mod":
        need(x.exact)
        return g.add(op, x, divisor, fmod=1 if x.real else g.rng.randint(0, 1))
    if op == "Pow":
        need((abs(x.array) < 200).all())
        return g.add(op, x, g.constant(g.rng.randint(0, 3), x.array.dtype), exact=False)
    if op == "Clip":
        return g.add(op, x, g.rng.choice([None, g.constant(-1, x.array.dtype)]), divisor)
    return g.add(op, x, divisor)


def cast(g, x):
    dtype = g.rng.choice(DTYPES)
    need(x.exact or dtype == "float32")
    need(dtype != "uint8" or not x.real)
    return g.add("Cast", x, to=code(dtype))


def reduce(g, x):
    number(x)
    rng, keep = g.rng, g.rng.randint(0, 1)
    if rng.random() < 0.15:
        need(x.exact and x.array.size)
        op = rng.choice(["ArgMax", "ArgMin"])
        return g.add(op, x, axis=g.axis(x), keepdims=keep, select_last_index=rng.randint(0, 1))
    if rng.random() < 0.12:
        flags = {"reverse": rng.randint(0, 1), "exclusive": rng.randint(0, 1)}
        return g.add("CumSum", x, g.constant(g.axis(x)), exact=False, **flags)
    op = rng.choice(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", *["LogSumExp"] * x.real])
    need(x.real or (abs(x.array) < 500).all())
    axes = rng.sample(range(x.rank), rng.randint(0, x.rank))
    return g.add(f"Reduce{op}", x, axes or None, keepdims=keep, exact=op in ("Max", "Min"))


def normalise(g, x):
    need(x.array.dtype == "float32" and x.array.size and (abs(x.array) < 50).all())
    axis, op = g.axis(x), g.rng.choice(["Softmax", "LogSoftmax", "Layer", "Instance", "Batch"])
    if "max" in op:
        return g.add(op, x, axis=axis, exact=False)
    need(op == "Layer" or x.rank > 2)
    shape, name = x.shape[axis:] if op == "Layer" else x.shape[1:2], f"{op}Normalization"
    affine = [g.operand(shape, "float32") for _ in range(2 + (op == "Batch"))]
    spread = [g.constant(abs(g.data(shape, "float32")), "float32")] * (op == "Batch")
    attributes = {"axis": axis} if op == "Layer" else {}
    return g.add(name, x, *affine, *spread, epsilon=0.5, exact=False, **attributes)


def product(g, x):
    number(x)
    need(x.rank)
    rng, dtype, k = g.rng, x.array.dtype, x.shape[-1]
    if x.rank == 2 and x.real and rng.random() < 0.4:
        n, flip = rng.choice(SIZES), rng.randint(0, 1)
        w, bias = g.operand([n, k] if flip else [k, n], dtype), g.operand([n], dtype)
        return g.add("Gemm", x, w, bias, transB=flip, alpha=rng.choice([1.0, 0.5]), exact=False)
    batch = x.shape[rng.randint(0, max(x.rank - 2, 0)) : -2] if rng.random() < 0.5 else ()
    shape = [*batch, k, rng.choice(SIZES)] if rng.random() < 0.9 else [k]
    return g.add("MatMul", x, g.operand(shape, dtype), exact=False)


def window(g, x):
    need(x.array.dtype == "float32" and 3 <= x.rank <= 5 and x.array.size)
    rng, rank, channels = g.rng, x.rank - 2, x.shape[1]
    op = rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Global"])
    if op == "Global":
        return g.add(rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), x, exact=False)
    taps = [rng.choice((1, 2, 3, 3, 5)[: 7 - 2 * rank + 1]) for _ in range(rank)]
    settings = {"kernel_shape": taps, "strides": [rng.choice((1, 1, 2, 3)) for _ in taps]}
    if rng.random() < 0.15:
        settings["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        need(all(s <= t for s, t in zip(settings["strides"], taps, strict=True)))
    else:
        settings["pads"] = [rng.randrange(n) for n in taps * 2]
        if "Pool" in op:
            settings["ceil_mode"] = rng.randint(0, 1)
        else:
            settings["dilations"] = [rng.choice((1, 1, 2)) for _ in taps]
    if "Pool" in op:
        more = {"count_include_pad": rng.randint(0, 1)} if op == "AveragePool" else {}
        made = g.add(op, x, exact=op == "MaxPool", **settings, **more)
    else:
        groups = rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
        each = rng.randint(1, 3)
        sides = [groups * each, channels // groups] if op == "Conv" else [channels, each]
        w = g.constant(g.data([*sides, *taps], "float32"), "float32")
        bias = g.operand([groups * each], "float32") if rng.random() < 0.5 else None
        made = g.add(op, x, w, bias, group=groups, exact=False, **settings)
    need(made.array.size)
    return made


def resize(g, x):
    need(x.array.dtype == "float32" and x.rank in (2, 4) and x.array.size)
    rng = g.rng
    modes = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    settings = {
        "mode": rng.choice(["nearest", "nearest", "linear"]),
        "coordinate_transformation_mode": rng.choice(modes),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "exact": False,
    }
    if rng.random() < 0.5:
        scales = g.constant([1] * (x.rank - 2) + rng.choices([1, 2, 3, 0.5, 1.5], k=2), "float32")
        made = g.add("Resize", x, None, scales, **settings)
    else:
        made = g.add("Resize", x, None, None, [*x.shape[:-2], *rng.choices(SIZES, k=2)], **settings)
    need(made.array.size)
    return made


def move(g, x):
    rng = g.rng
    op = rng.choice(
        ["Transpose"] * 3 + ["Reshape"] * 3 + ["Flatten", "Squeeze", "Unsqueeze", "Tile", "Expand"]
    )
    if op == "Transpose":
        need(x.rank)
        return g.add(op, x, perm=rng.sample(range(x.rank), x.rank))
    if op == "Reshape":
        need(x.array.size)
        kept = rng.randint(0, x.rank)
        left, shape = math.prod(x.shape[kept:]), [0] * kept
        for _ in range(rng.randint(0, 2)):
            shape.append(rng.choice([n for n in range(1, 9) if left % n == 0]))
            left //= shape[-1]
        shape.insert(rng.randint(kept, len(shape)), -1)
        return g.add(op, x, shape)
    if op == "Flatten":
        return g.add(op, x, axis=rng.randint(-x.rank, x.rank))
    if op == "Squeeze":
        need(1 in x.shape)
        return g.add(op, x, rng.choice([None, [x.shape.index(1)]]))
    if op == "Unsqueeze":
        return g.add(op, x, [rng.randint(-x.rank - 1, x.rank)])
    if op == "Tile":
        need(x.rank)
        return g.add(op, x, [rng.choice((1, 1, 2, 3)) for _ in x.shape])
    return g.add(
        op, x, [2] * rng.randint(0, 1) + [3 if n == 1 else rng.choice((1, n)) for n in x.shape]
    )


def cut(g, x):
    rng, axis = g.rng, g.axis(x)
    size, op = x.shape[axis], rng.choice(["Slice", "Slice", "Slice", "Split", "Concat", "Concat"])
    if op == "Slice":
        start, end = (rng.choice(FAR) if rng.random() < 0.3 else rng.randint(-9, 9) for _ in "se")
        step = rng.choice((1, 1, 1, 2, 3, -1, -1, -2))
        need(step > 0 or end < 2**31 - 1)  # ONNX Runtime reads that as the open end.
        made = g.add(op, x, [start], [end], [axis], [step])
        need(made.array.size or rng.random() < 0.15)
        return made
    if op == "Split":
        first = rng.randint(0, size)
        if rng.random() < 0.5:
            return g.add(op, x, [first, size - first], axis=axis, results=2)
        need(size > 1)
        return g.add(op, x, axis=axis, num_outputs=2, results=2)
    shape = list(x.shape)
    shape[axis] = rng.randint(0, 4)
    parts = [x, rng.choice([x, g.operand(shape, x.array.dtype)]), *[x] * rng.randint(0, 1)]
    return g.add(op, *rng.sample(parts, len(parts)), axis=axis)


def index(g, x):
    rng, axis = g.rng, g.axis(x)
    size, op = (
        x.shape[axis],
        rng.choice(["Gather", "Gather", "GatherElements", "Pad", "Pad", "Trilu"]),
    )
    need(x.array.size)
    if op.startswith("Gather"):
        shape = rng.choices((1, 2, 3), k=rng.randint(0, 2)) if op == "Gather" else x.shape
        places = np.random.default_rng(rng.getrandbits(32)).integers(-size, size, shape)
        return g.add(op, x, g.constant(places, rng.choice(["int64", "int32"])), axis=axis)
    if op == "Trilu":
        need(x.rank > 1 and x.array.dtype != "uint8")
        return g.add(op, x, g.constant(rng.randint(-3, 3)), upper=rng.randint(0, 1))
    mode = rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
    pads = [rng.randint(0, min(2, size - 1)) for _ in "ab"]
    fill = g.constant(1, x.array.dtype) if rng.random() < 0.5 else None
    return g.add(op, x, pads, fill, [axis], mode=mode)


def measure(g, x):
    """Arithmetic on a size, as exporters write it, and something that it decides."""
    rng, axis = g.rng, g.axis(x)
    dtype = rng.choice(["int64", "int64", "int32"])
    size = g.add("Gather", g.add("Cast", g.add("Shape", x), to=code(dtype)), [axis])
    for _ in range(rng.randint(0, 2)):
        other = g.constant([rng.randint(1, 3)], dtype)
        op = rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where"])
        if op == "Where":
            test = g.add(rng.choice(["Equal", "Less", "Greater"]), size, other)
            size = g.add(op, test, other, size)
        else:
            size = g.add(op, size, other)
    wide = g.add("Cast", size, to=code("int64"))
    match rng.choice(["Slice", "Slice", "Range", "Expand", "ConstantOfShape", "Add", "itself"]):
        case "Slice":
            return g.add("Slice", x, *rng.choice([([0], wide), (wide, [FAR[0]])]), [axis])
        case "Range":
            return g.add(
                "Range", g.constant(1, dtype), g.add("Squeeze", size), g.constant(2, dtype)
            )
        case "Expand":
            return g.add("Expand", g.add("Unsqueeze", x, [-1]), wide)
        case "ConstantOfShape":
            return g.add("ConstantOfShape", wide)
        case "Add":
            number(x)
            return g.add("Add", x, g.add("Cast", size, to=code(x.array.dtype)))
    return size


def rare(g, x):
    rng = g.rng
    need(x.array.size and x.rank)
    match rng.choice(
        ["Depth", "OneHot", "Einsum", "GatherND", "ScatterND", "crop", "Norm", "like"]
    ):
        case "Depth":
            need(x.rank == 4 and x.real)
            if rng.random() < 0.5:
                return g.add("SpaceToDepth", x, blocksize=2)
            return g.add("DepthToSpace", x, blocksize=2, mode=rng.choice(["DCR", "CRD"]))
        case "OneHot":
            need(x.array.dtype == "int64" and ((x.array >= -30) & (x.array < 30)).all())
            return g.add("OneHot", x, g.constant(30), [2, 5], axis=rng.randint(-1, x.rank))
        case "Einsum":
            need(x.real)
            own = "abcdefg"[: x.rank]
            kept = "".join(rng.sample(f"{own}z", rng.randint(0, x.rank)))
            w = g.operand([x.shape[-1], 3], x.array.dtype)
            return g.add("Einsum", x, w, equation=f"{own},{own[-1]}z->{kept}", exact=False)
        case "GatherND":
            depth = rng.randint(1, x.rank)
            return g.add("GatherND", x, [[rng.randrange(-n, n) for n in x.shape[:depth]]] * 2)
        case "ScatterND":
            updates = g.operand([1, *x.shape[1:]], x.array.dtype)
            return g.add("ScatterND", x, [[rng.randrange(-len(x.array), len(x.array))]], updates)
        case "Norm":
            need(x.array.dtype == "float32" and x.exact)
            return g.add("LpNormalization", x, axis=g.axis(x), exact=False)
        case "like":
            return g.add("Reshape", g.add("Flatten", x, axis=g.axis(x)), g.add("Shape", x))
    need(x.shape[-1] > 2 and x.array.dtype != bool)
    g.nodes.append(
        helper.make_node(
            "Pad",
            [x.name, g.constant([-1, 2]).name, "", g.constant([-1]).name],
            [name := f"v{len(g.nodes)}"],
        )
    )
    return Value(name, np.pad(x.array[..., 1:], [(0, 0)] * (x.rank - 1) + [(0, 2)]), x.exact)


STEPS = [unary, binary, move, cut] * 3 + [reduce, window, measure, quotient] * 2
STEPS += [cast, normalise, product, resize, index, index, window, rare, rare]

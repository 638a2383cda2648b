"""Seeded random workloads, and random steps to take on them."""

import contextlib

from registry import Schedule, ScheduleError, Workload, ops, te
from registry.schedule import Stage

SIZES = (1, 1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 37, 64, 67)


def random_workload(rng, zeros=True):
    def n(most=67):
        if zeros and rng.random() < 0.02:
            return 0
        return rng.choice([size for size in SIZES if size <= most])

    makers = (_product, _product, _convolution, _convolution, _rows, _movement, _custom)
    return rng.choice(makers)(rng, n)


def _const(rng):
    return rng.choice(("", "const."))


def _product(rng, n):
    t = rng.choice(("f32", "f32", "f32", "f64", "i32", "i8"))
    b, m, k, j = n(3), n(), n(), n()
    dense = f"dense({t}[{m},{k}], {_const(rng)}{t}[{j},{k}])"
    specs = [dense, f"matmul({t}[{b},{m},{k}], {_const(rng)}{t}[{k},{j}])", f"transpose({dense})"]
    if t[0] == "f":
        scores = f"matmul({t}[{b},{m},{k}], {t}[{b},{k},{j or 1}])"
        specs += [
            f"gelu({dense} + const.{t}[{j}])",
            f"relu({dense} + {t}[{m},{j}]) * {t}[{m},1]",
            f"dense(tanh({dense}), const.{t}[{n()},{j}])",
            f"matmul(softmax({scores}), {t}[{b},{j or 1},9])",
        ]
    return Workload.parse(rng.choice(specs))


def _convolution(rng, n):
    b, c, o = n(3), n(17) or 1, n(37) or 1
    h, w = n(13) + 4, n(17) + 4
    k, s, p = rng.choice((1, 2, 3, 3, 3)), rng.choice((1, 1, 2, 3)), rng.choice((0, 1))
    x, weights = f"f32[{b},{c},{h},{w}]", f"{_const(rng)}f32[{o},{c},{k},{k}]"
    options = f"stride={s}, padding={p}"
    specs = [
        f"conv2d({x}, {weights}, {options})",
        f"relu(conv2d({x}, const.f32[{o},{c},3,3], padding={p}) + const.f32[{o},1,1])",
        f"conv2d(f32[{b},{h},{w},{c}], {weights}, {options}, layout='NHWC')",
        f"conv2d({x}, const.f32[{c},1,{k},{k}], {options}, groups={c})",
        f"conv2d(f32[{b},{2 * c},{h},{w}], const.f32[{2 * o},{c},2,2], dilation=2, groups=2)",
        f"conv2d(f32[{b},{3 * c},{h},{w}], const.f32[{3 * o},{c},{k},{k}], {options}, groups=3)",
        f"relu(conv2d_transpose({x}, {_const(rng)}f32[{c},{o},{k + 1},{k}], {options}))",
        f"conv1d(f32[{b},{c},{w}], const.f32[{o},{c},{k}], {options})",
        f"conv3d(f32[{b},2,4,{h},{w}], const.f32[{o},2,2,{k},{k}], {options})",
        f"max_pool2d({x}, 3, {options})",
        f"avg_pool2d(conv2d({x}, {weights}), 2)",
        f"conv2d({x}, const.f32[{o},{c},3,3], padding=1) + f32[{b},{o},{h},{w}]",
    ]
    return Workload.parse(rng.choice(specs))


def _rows(rng, n):
    t = rng.choice(("f32", "f32", "f64"))
    a, b, c = n(7), n() or 1, n() or 1
    x, axis = f"{t}[{a},{b},{c}]", rng.choice((1, 2))
    specs = [
        f"softmax({x}, axis={axis})",
        f"layer_norm({x}, const.{t}[{c}], const.{t}[{c}])",
        f"sum({x})",
        f"sum({t}[{b * 300 + 1},{c}], axis=0)",
        f"max({t}[2,{b * 3000}], axis=1)",
        f"mean({x}, axis={axis}, keepdims=True) - {x}",
        f"max(i8[{a},{b},{c}], axis={axis})",
        f"sum(u8[{a},{b},{c}], axis={axis})",
    ]
    return Workload.parse(rng.choice(specs))


def _movement(rng, n):
    t = rng.choice(("f32", "f64", "i32", "u8", "i64"))
    a, b, c = n(7), n(), n()
    x = f"{t}[{a},{b},{c}]"
    specs = [
        f"transpose({x}, {tuple(rng.sample(range(3), 3))})",
        f"reshape({x}, ({c},{a * b})) + {t}[{c},1]",
        f"{x} * {t}[{b},1] - {_const(rng)}{t}[{c}]",
        f"take({_const(rng)}{t}[{b or 1},{c}], i64[{a},3], axis=0)",
        f"cast({x}, 'float32') * sigmoid(const.f32[{c}])",
        f"clip({x}, 0, 1)",
    ]
    return Workload.parse(rng.choice(specs))


def _custom(rng, n):
    """Several outputs, one of which feeds the others; guards, indices as values, two reads."""
    rows, columns = n() or 1, n() or 1
    x = te.placeholder((rows, columns), "float32", name="x")
    k = te.reduce_axis(columns, name="k")
    gram = ops.dense(x, x)
    shifted = te.compute(
        (rows, rows), lambda i, j: te.where((j >= 2) & (i > j % 3), gram[i, j - 2], i - j), name="s"
    )
    prefix = te.compute(
        (rows, columns), lambda i, j: te.sum(te.where(k <= j, x[i, k], 0.0), axis=k), name="p"
    )
    flipped = te.compute((rows, columns), lambda i, j: prefix[rows - 1 - i, j // 2], name="f")
    least = te.compute((rows,), lambda i: te.min(te.abs(x[i, columns - 1 - k]), axis=k), name="m")
    return Workload([x], rng.sample([gram, shifted, flipped, least], rng.randint(1, 3)))


def random_steps(workload, target, rng):
    """Whatever the primitives accept, however unwise: the rules would never write these."""
    schedule = Schedule(workload, target)
    for moves, most in ((_RESHAPING, 12), (_PLACING, 14)):
        for _ in range(rng.randrange(most)):
            live = [stage for stage in schedule.stages if not stage.inlined and stage.loops]
            if live:
                stage = rng.choice([*live, *[s for s in live if s == schedule.anchor] * 2])
                with contextlib.suppress(ScheduleError, IndexError):
                    rng.choice(moves)(stage, rng)
    return schedule


def _fuse(stage, rng):
    first = rng.randrange(len(stage.loops))
    stage.fuse(*stage.loops[first : first + rng.choice((2, 2, 3))])


def _split(stage, rng):
    factors = [rng.choice((1, 2, 3, 4, 6, 16, 20)) for _ in range(rng.choice((1, 1, 2)))]
    stage.split(rng.choice(stage.loops), *factors)


def _reorder(stage, rng):
    stage.reorder(*rng.sample(stage.loops, len(stage.loops)))


def _unroll(stage, rng):
    unrolled = sum(loop.mark == "unroll" for loop in stage.loops)
    stage.unroll(rng.choice([x for x in stage.loops if unrolled < 2 and x.extent in range(7)]))


def _compute_at(stage, rng):
    for read in rng.sample(stage.operands, len(stage.operands)):
        for other in stage.steps.plan.flow.live:
            if other.writes is read.tensor:
                Stage(stage.steps, other.key).compute_at(rng.choice(stage.loops[:4]))


def _somewhere(stage, rng):
    return rng.choice([None, *stage.loops])


_RESHAPING = (
    *(_split, _reorder) * 3,
    _fuse,
    _fuse,
    lambda stage, rng: stage.inline(),
    lambda stage, rng: rng.choice(stage.consumers).inline(stage),
    lambda stage, rng: stage.rfactor(rng.choice(stage.loops)),
    lambda stage, rng: stage.rewrite("winograd", tile=rng.choice((2, 4))),
    lambda stage, rng: stage.rewrite("stride_phases"),
    lambda stage, rng: stage.rewrite("skip_padding"),
    lambda stage, rng: stage.tensorize(rng.choice(stage.loops)),
)
_PLACING = (
    *(_unroll, _compute_at, lambda stage, rng: stage.vectorize(stage.loops[-1])) * 3,
    _split,
    _reorder,
    lambda stage, rng: stage.parallel(rng.choice(stage.loops)),
    lambda stage, rng: stage.cache_write(rng.choice(stage.loops)),
    lambda stage, rng: stage.pack(rng.choice(stage.operands), _somewhere(stage, rng)),
    lambda stage, rng: stage.pack(rng.choice(stage.operands), _somewhere(stage, rng)),
    lambda stage, rng: stage.cache_read(rng.choice(stage.operands), _somewhere(stage, rng)),
    lambda stage, rng: stage.prefetch(rng.choice(stage.operands), rng.choice(stage.loops), 3),
)

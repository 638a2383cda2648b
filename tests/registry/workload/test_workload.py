"""The canonical form, the three hashes, and binding dimensions."""

import copy
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from registry.errors import WorkloadError
from registry.workload import Workload, ops, te
from registry.workload.scalar.expr import loads

parse = Workload.parse

# Registries store these. If one changes, so must CANONICAL_VERSION.
GOLDEN = {
    "dense(f32[128,768], const.f32[3072,768])": (
        "a45b9f559cb5a899 13afa15f7eb1e9c3 2c59057517c7cb79"
    ),
    "relu(conv2d(f32[n,8,9,9], const.f32[4,4,3,3], 2, 1, groups=2) + const.f32[4,1,1])": (
        "2c7c4cee26c2c763 3a6e3094c90cca93 5ab35c79a2b1a852"
    ),
    "matmul(softmax(f32[2,5,7] * 0.125), f32[2,7,3])": (
        "400d88be75ad3f14 6e80f4c3e3239cf2 6abba6d3518552d6"
    ),
    "take(reshape(u8[n,m], -1), i32[3])": ("c336a992d698e836 a4a30c527464a9a2 2bd3c098b89a63b7"),
}


def hashes(workload):
    return " ".join(h[:16] for h in (workload.hash, workload.family_hash, workload.anchor_hash))


def structure(workload):
    return [(s.name, [node.source.name for node in loads(s.body)]) for s in workload.stages]


@pytest.mark.parametrize("spec", GOLDEN)
def test_golden_hashes(spec):
    assert hashes(parse(spec)) == GOLDEN[spec]


def test_nothing_depends_on_the_hash_seed():
    code = (
        "import sys; from registry.workload import Workload\n"
        "for w in map(Workload.parse, sys.argv[1:]): print(w.hash, w.family_hash, w.to_json())"
    )
    expected = "".join(f"{w.hash} {w.family_hash} {w.to_json()}\n" for w in map(parse, GOLDEN))
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", code, *GOLDEN]
        assert subprocess.check_output(command, env=environment, text=True) == expected


def test_every_spelling_of_dense_is_one_workload():
    a = te.placeholder(np.array([128, 768]), np.float32, name="A")
    w = te.placeholder((np.int32(3072), 768), "float32", name="W", constant=True)
    k = te.reduce_axis(np.int64(768), name="r")
    outputs = [
        te.compute((128, 3072), lambda i, j: te.sum(a[i, k] * w[j, k], axis=k), name="C"),
        te.compute((128, 3072), lambda p, q: te.sum(w[q, k + 1 - 1] * a[p * 2 - p, k], axis=[k])),
        ops.dense(a, w),
        ops.einsum("mk,nk->mn", a, w),
    ]
    dense = parse("dense(f32[128,768], const.f32[3072,768])")
    for workload in (Workload([a, w], [output]) for output in outputs):
        assert workload == dense
        assert hashes(workload) == hashes(dense)
        assert workload.anchor.producers == workload.inputs == (a, w)
    assert (dense.flops, dense.anchor_sizes) == (2 * 128 * 3072 * 768, (128, 3072, 768))


def test_equal_guards_and_renamed_dimensions_are_one_workload():
    x = te.placeholder((4,))
    first = te.compute((6,), lambda i: te.where((i >= 1) & (i < 5), x[i - 1], 0))
    second = te.compute((6,), lambda i: te.where((i - 1 <= 3) & (i > 0), x[i - 1], 0.0))
    assert Workload([x], [first]) == Workload([x], [second])
    assert parse("matmul(f32[a,b], f32[b,4])") == parse("matmul(f32[z,y], f32[y,4])")


def test_different_computations_have_different_hashes():
    specs = [
        "f32[4,4] - f32[4,4]",
        "f64[4,4] - f64[4,4]",
        "f32[4,4] - const.f32[4,4]",
        "f32[4,4] - f32[4]",
        "f32[4,4] - f32[4,1]",
        "f32[4,4] - f32[1,4]",
        "f32[4,4] * 0.0",
        "f32[4,4] * -0.0",
        "f32[4,4] / 2",
        "2 / f32[4,4]",
        "f32[n,n] * 2",
        "f32[n,m] * 2",
        "matmul(f32[4,4], f32[4,4])",
        "dense(f32[4,4], f32[4,4])",
        "sum(f32[4,4], 0)",
        "sum(f32[4,4], 1)",
        "max(f32[4,4], 1)",
        "conv1d(f32[1,1,4], f32[1,1,3], padding=((0,1),))",
        "conv1d(f32[1,1,4], f32[1,1,3], padding=((1,0),))",
    ]
    a, b = te.placeholder((4, 4)), te.placeholder((4, 4))
    d = a - b
    others = [[b - a], [a - a], [d, d * 2], [d * 2, d], [d, (a - b) * 2], [d * 2]]
    workloads = [*map(parse, specs), *(Workload([a, b], outputs) for outputs in others)]
    assert len(set(workloads)) == len(workloads)


def test_stage_order_does_not_depend_on_how_a_sum_was_written():
    a, b = te.placeholder((4,), name="a"), te.placeholder((4,), name="b")
    for x, y in [(ops.exp(a), ops.relu(b)), (ops.exp(a), ops.exp(b)), (a * 2, a * 3)]:
        first, second = Workload([a, b], [x + y]), Workload([a, b], [y + x])
        assert first.to_json() == second.to_json()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dense(f32[1,8], f32[4,8]) + f32[4]", "dense(f32[7,1], f32[1,1]) + f32[1]"),
        ("f32[1,8] + f32[1,8]", "f32[5,8] + f32[5,8]"),
        ("conv2d(f32[1,3,9,9], f32[8,3,1,1])", "conv2d(f32[8,4,7,5], f32[2,4,3,2], 2, 3, 2)"),
        (
            "conv2d(f32[1,4,9,9], f32[4,1,3,3], groups=4)",
            "conv2d(f32[2,4,9,9], f32[8,2,1,1], groups=2)",
        ),
        (
            "conv2d_transpose(f32[1,3,4,4], f32[3,2,1,1])",
            "conv2d_transpose(f32[2,3,4,4], f32[3,2,4,4], 2, 1)",
        ),
        ("f32[4] * 2 + f32[4] * 3", "f32[9] * 3 + f32[9] * 2"),
        ("softmax(f32[1,1])", "softmax(f32[8,100])"),
        ("layer_norm(f32[1,8], f32[8], f32[8])", "layer_norm(f32[5,1], f32[1], f32[1], 0.1)"),
        ("reshape(f32[2,6], (3,4))", "reshape(f32[1,5], (5,1))"),
    ],
)
def test_a_family_shares_its_structure(first, second):
    a, b = parse(first), parse(second)
    assert a.hash != b.hash
    assert a.family_hash == b.family_hash
    assert structure(a) == structure(b)
    assert len(a.sizes) == len(b.sizes)


def test_an_anchor_ignores_what_is_around_it():
    specs = [
        "dense(f32[1,768], const.f32[768,768])",
        "tanh(dense(f32[1,768], const.f32[768,768]))",
        "dense(f32[3,8], f32[4,8])",
        "dense(softmax(f32[3,8]), const.f32[4,8] * 2) + f32[4]",
    ]
    workloads = [parse(spec) for spec in specs]
    assert {w.anchor.name for w in workloads} == {"dense"}
    assert len({w.anchor_hash for w in workloads}) == 1
    assert len({w.family_hash for w in workloads}) == len(specs)
    for other in ("matmul(f32[3,8], f32[8,4])", "dense(f64[3,8], f64[4,8])"):
        assert parse(other).anchor_hash != workloads[0].anchor_hash
    assert parse("softmax(f32[3,4])").anchor.name == "softmax_max"
    assert parse("relu(exp(f32[3]))").anchor.name == "relu"


@pytest.mark.parametrize(
    "spec",
    [
        "gelu(dense(f32[n,8], const.f32[4,8]) + const.f32[1,4])",
        "matmul(softmax(matmul(f32[2,n,4], f32[2,4,n]) / n), f32[1,n,4])",
        "matmul(f32[n,3,4], f32[1,4,2]) * f32[1,1,1]",
        "conv2d(f32[n,4,n+3,2*n+2], f32[4,2,3,3], 2, 1, groups=2)",
        "conv2d_transpose(f32[n,4,n+1,3], f32[4,2,3,3], 2, 1)",
        "avg_pool2d(max_pool2d(f32[1,n,n+6,8], 3, 2, 1), 2)",
        "layer_norm(f32[3,n], f32[n], f32[n])",
        "mean(i32[n,3], 0) + i32[3] * n + i64[3] * n",
        "reshape(f32[n,12,n], (3*n, 4, n))",
        "reshape(f32[n,12], (-1, 2, 2))",
        "reshape(conv2d(f32[2,1,n+3,n+4], f32[3,1,3,3], 2), (2,-1))",
        "einsum('ij,ij->i', f32[n,1], f32[n,n])",
        "take(f32[n+1,4], i64[n], 0)",
    ],
)
@pytest.mark.parametrize("size", [0, 1, 2, 7])
def test_binding_gives_exactly_the_static_workload(spec, size):
    dynamic, static = parse(spec), parse(re.sub(r"\bn\b", str(size), spec))
    assert dynamic.dims == ("n",)
    for bound in (dynamic.bind(n=size), Workload.from_json(dynamic.to_json()).bind(n=size)):
        assert hashes(bound) == hashes(static)
        assert structure(bound) == structure(static)
        assert (bound.name, bound.spec, bound.dims) == (static.name, static.spec, ())
    if size > 1:
        assert dynamic.family_hash == static.family_hash
        assert structure(dynamic) == structure(static)


def test_dimensions_bind_one_at_a_time():
    workload = parse("matmul(f32[n,m], f32[m,4])", "mm")
    half = workload.bind(m=np.int64(3))
    assert (half.name, half.dims) == ("mm[m=3]", ("n",))
    assert half.bind(n=2) == parse("matmul(f32[2,3], f32[3,4])")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"m": 1}, "no dimension 'm'; it has: n"),
        ({"n": -1}, "from 0 up"),
        ({"n": 2.0}, "whole number"),
        ({"n": 1}, "not defined for n=1: a size cannot be negative"),
        ({"n": 2**50}, "2\\^40"),
    ],
)
def test_wrong_bindings(sizes, message):
    with pytest.raises(WorkloadError, match=message):
        parse("conv1d(f32[1,1,n], f32[1,1,5])").bind(**sizes)


def test_a_dynamic_workload_has_no_size():
    with pytest.raises(WorkloadError, match=r"bind\(n=...\)"):
        _ = parse("relu(f32[n])").flops


def test_names_are_kept_and_made_unique():
    a, b = te.placeholder((4,)), te.placeholder((4,), name="x0")
    k, also_k = te.reduce_axis(2, "i"), te.reduce_axis(2, "i")
    total = te.compute((4,), lambda i: te.sum(a[k + also_k] * b[i], [k, also_k]), "relu_1")
    workload = Workload([a, b], [ops.relu(ops.relu(total))])
    assert [t.name for t in workload.inputs] == ["x0_1", "x0"]
    assert [t.name for t in workload.stages] == ["relu_1", "relu", "relu_2"]
    assert [axis.name for axis in workload.anchor.reduce_axes] == ["i_1", "i_2"]
    assert workload.anchor.producers[0] in workload.inputs


def test_every_output_is_a_stage_of_its_own():
    a = te.placeholder((4,))
    doubled = a * 2
    workload = Workload([a], [doubled, a, doubled])
    assert [stage.name for stage in workload.outputs] == ["mul", "copy", "copy_1"]
    assert set(workload.outputs) == set(workload.stages)


def test_wrong_inputs_and_outputs():
    a, b = te.placeholder((4,), name="a"), te.placeholder((4,), name="a")
    for inputs, outputs, message in [
        ([a], [a + b], "not among the workload's inputs"),
        ([a, b], [a + b], "two inputs are named 'a'"),
        ([a, a], [a * 2], "listed twice"),
        ([a * 2], [a * 3], "must be a te.placeholder"),
        ([a], [], "at least one output"),
        ([a], [a[0]], "not Value"),
    ]:
        with pytest.raises(WorkloadError, match=message):
            Workload(inputs, outputs)


def test_shared_subexpressions_do_not_blow_up():
    a = te.placeholder((4,))

    def element(i):
        value = a[i]
        for _ in range(50):
            value = value * value + value
        return value

    workload = Workload([a], [te.compute((4,), element)])
    assert workload.flops == 400
    assert len(str(workload)) + len(workload.to_json()) < 10_000
    assert copy.deepcopy(workload) == workload


def test_printing():
    assert str(parse("relu(dense(f32[n,8], const.f32[4,8]))", "layer")).splitlines() == [
        "workload layer",
        "  x0: f32[n,8]",
        "  x1: const.f32[4,8]",
        "  dense: f32[n,4] = [i, j] -> sum(x0[i, k] * x1[j, k] for k < 8)",
        "  relu: f32[n,4] = [i0, i1] -> max(dense[i0, i1], 0.0)",
        "  return relu",
    ]

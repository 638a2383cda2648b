"""Text specs: spellings, limits and messages."""

import inspect
import random

import pytest

from registry.errors import SpecError, WorkloadError
from registry.workload import Workload, ops
from registry.workload.spec import OPERATORS, add_operator

CLEAN = "dense(f32[2,8], const.f32[4,8]) * 0.5"


@pytest.mark.parametrize(
    "spec",
    [
        "  dense( float32[2, 8],\n\tconst.float32[4,8], ) * .5  # halved",
        "(dense(f32[2,8],\u00a0const.f32[4,8]))*0.5",
    ],
)
def test_spellings_of_one_spec(spec):
    workload = Workload.parse(spec)
    assert workload == Workload.parse(CLEAN)
    assert workload.spec == workload.name == CLEAN


def test_inputs_are_named_from_left_to_right():
    workload = Workload.parse("i8[3] + dense(w=const.f32[3,5], x=f64[5]), relu(u8[()])")
    assert list(map(repr, workload.inputs)) == [
        "x0: i8[3]",
        "x1: const.f32[3,5]",
        "x2: f64[5]",
        "x3: u8[()]",
    ]
    assert len(workload.outputs) == 2


def test_the_cause_is_underlined():
    with pytest.raises(SpecError) as caught:
        Workload.parse("relu(dnese(f32[é,8], f32[4,8]))")
    assert str(caught.value).splitlines() == [
        "unknown operator 'dnese'; did you mean 'dense'?",
        "  relu(dnese(f32[é,8], f32[4,8]))",
        "       ^^^^^",
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "empty"),
        ("relu(f32[2]", "never closed"),
        ("relu(f8[2])", "unknown element type 'f8'"),
        ("x * (x := f32[2])", "name it where it first stands"),
        ("(x := f32[2]) + (x := f32[2])", "already means something else"),
        ("(n := f32[n]) + n", "already means something else"),
        ("(x := 2) * f32[2]", "only a tensor can be named"),
        ("concat(f32[2], f32[2])", "as one list"),
        ("concat([f32[2,3], f32[3,2]])", "may differ only along axis 0"),
        ("pad(f32[2,3], (1,2,3,4))", "one value or 2, not 4"),
        ("pad(f32[2,3], -1)", "from 0 up"),
        ("pad(f32[2,3], 1, 'mirror')", "mode is one of"),
        ("pad(f32[0,3], 1, 'edge')", "nothing to repeat"),
        ("argmax(f32[2,3], (0,1))", "must be a whole number"),
        ("rms_norm(f32[2,3], f32[2])", "shape of the last axes"),
        ("attention(f32[3,2,4], f32[2,2,4], f32[2,2,4])", "a multiple of k's"),
        ("attention(f32[2,4], f32[3,4], f32[2,4])", "a value for each key"),
        ("attention(f32[2,4], f32[3,4], f32[3,4], bool[5,2,3])", "does not broadcast"),
        ("relu(flaot32[2])", "did you mean 'float32'"),
        ("relu(f32(2))", "square brackets"),
        ("relu(f32[])", r"f32\[\(\)\]"),
        ("relu(const.f32)", "needs a shape"),
        ("relu(cons.f32[2])", "const.f32"),
        ("relu(x)", "unknown name 'x'"),
        ("relu(f32[2.5])", "whole number"),
        ("relu(f32[2], 3)", r"It is relu\(x\)"),
        ("softmax(f32[2], axes=0)", "did you mean 'axis'"),
        ("sum(f32[2], keepdims=true)", "did you mean 'True'"),
        ("max_pool2d(f32[1,2,2,2], 2, layout=NHWC)", "text needs quotes"),
        ("f32[2,2] @ f32[2,2]", "matmul"),
        ("f32[2] ** 2", "may hold only"),
        ("f32[2] * (1 / 0)", "division by zero"),
        ("'a' * 99999999999", "arithmetic takes numbers"),
        ("1 + 2", "must compute a tensor"),
        ("print('hello')", "unknown operator 'print'"),
        ("relu(f32[2]).shape", "may hold only"),
        ("relu(f32[2])\0", "cannot be in a spec"),
        ("f32[2] + " * 500 + "1", "at most 4096 characters"),
        ("relu(" * 100 + "f32[2]" + ")" * 100, "nested at most 64"),
        ("(" * 1000 + "f32[2]" + ")" * 1000, "nested at most 64"),
        ("-" * 4000 + "f32[2]", "nested at most 64"),
        ("relu(f32[9999999,9999999])", "2\\^40 elements"),
        ("f32[9999999,1] + f32[9999999]", "2\\^40 elements"),
        (f"relu(f32[{'9' * 400}])", "64 bits"),
        ("relu(f32[" + "*".join(f"(a{n}+b{n})" for n in range(40)) + "])", "1000 terms"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes(spec, message):
    with pytest.raises(SpecError, match=message):
        Workload.parse(spec)


def test_any_arguments_give_a_workload_or_a_spec_error():
    rng = random.Random(0)
    tensors = ["f32[2,2,4,4]", "f32[2,2,1,1]", "i8[n,4]", "bool[4]", "f64[()]", "u8[0,n]"]
    others = ["0", "1", "-1", "2", "1e999", "None", "True", "'ij'", "()", "(1,2)", "((1,),)", "i8"]
    others += ["n", "(n,-1)", "(f32[1],)", "9223372036854775807"]
    accepted = 0
    for _ in range(1500):
        name = rng.choice(ops.__all__)
        count = rng.randint(1, len(inspect.signature(getattr(ops, name)).parameters))
        args = [rng.choice(tensors if rng.random() < 0.9 - p / 3 else others) for p in range(count)]
        try:
            accepted += bool(Workload.parse(f"{name}({', '.join(args)})").stages)
        except SpecError as error:
            assert "^" in str(error)
    assert accepted > 200


def test_a_name_in_front_of_a_spec_is_pointed_to_its_argument():
    with pytest.raises(SpecError, match=r"parse\(spec, name\)"):
        Workload.parse("ffn: relu(f32[4])")


def test_a_named_tensor_is_one_input():
    workload = Workload.parse("silu(dense(x := f32[n,4], f32[8,4])) * dense(x, f32[8,4])")
    assert [x.name for x in workload.inputs] == ["x0", "x1", "x2"]
    assert Workload.parse(workload.bind(n=3).spec) == workload.bind(n=3)


def test_a_dimension_may_have_an_operators_name():
    workload = Workload.parse("pad(f32[pad,min], 1)").bind(pad=2, min=3)
    assert workload.spec == "pad(f32[2,3], 1)"


def test_an_added_operator_can_be_called_from_a_spec(monkeypatch):
    def scaled(x, *, by=2.0):
        return x * by

    monkeypatch.setattr("registry.workload.spec.OPERATORS", dict(OPERATORS))
    add_operator("scaled", scaled)
    assert Workload.parse("scaled(f32[4], by=3.0)") == Workload.parse("f32[4] * 3.0")
    for name in ("scaled", "relu", "f32", "const"):
        with pytest.raises(WorkloadError, match=f"'{name}' is taken"):
            add_operator(name, scaled)
    with pytest.raises(WorkloadError, match="identifier"):
        add_operator("two words", scaled)

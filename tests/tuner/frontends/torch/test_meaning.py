"""A compiled graph means what eager does: its values, its memory, and the arguments it takes."""

import dis
import inspect
import warnings

import pytest

import tuner
from registry import Target, dispatch
from registry.errors import ArgumentError, FallbackWarning
from tuner.backends import trust
from tuner.graph.operators.base import IN_ATEN
from tuner.graph.operators.elementwise import Cos
from tuner.serving.executor import Executor

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
from tuner.frontends.torch import bound, operators  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def compiled(function, **keywords):
    return torch.compile(function, backend="tunebook", **keywords)


def assert_like_eager(function, *calls, **tolerances):
    fast = compiled(function)
    with dispatch() as block:
        for args in calls:
            torch.testing.assert_close(fast(*args), function(*args), equal_nan=True, **tolerances)
    assert block.misses


def forms_of(name):
    """The names of the arguments of each overload that a functional graph can hold."""
    library, _, own = name.rpartition(".")
    packet = getattr(getattr(torch.ops, library or "aten"), own, None)
    for overload in packet.overloads() if packet else ():
        op = getattr(packet, overload)
        is_dispatched = torch._C._dispatch_has_kernel(op.name())
        if is_dispatched and not op._schema.is_mutable and "Dimname" not in str(op._schema):
            names = (x.name for x in op._schema.arguments)
            yield f"{name}.{overload}", ["x" if x in ("self", "input") else x for x in names]


def test_a_translator_takes_every_argument_of_its_operator():
    refused = {
        form
        for name in (*operators.OPERATORS, *IN_ATEN)
        for form, names in forms_of(name)
        if operators.taken_by(name, names) is None
    }
    # These stay with PyTorch. It takes the last three kinds apart before we see them.
    assert refused == {
        "_scaled_dot_product_flash_attention.quantized",
        *(f"{name}.dtype" for name in ("addmm", "bmm", "mm", "view")),
        *(f"{name}.other" for name in ("max", "min")),
        *(f"{name}.{form}" for name in ("var", "var_mean") for form in ("default", "dim")),
        "where.default",
    }


def test_a_translator_reads_every_argument_that_it_takes():
    for name, translator in operators.OPERATORS.items():
        code = translator.__code__
        assert not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS), name
        loads = [x.argval for x in dis.get_instructions(code) if "LOAD_" in x.opname]
        read = {each for x in loads for each in (x if isinstance(x, tuple) else [x])}
        assert set(inspect.signature(translator).parameters) <= read, name


@pytest.mark.parametrize(("error", "late"), [(OverflowError, False)])
def test_a_bug_in_a_translator_is_not_taken_for_a_limit(error, late, monkeypatch):
    def fail(*_):
        raise error("a slip")

    broken = (lambda site, x: site.map(fail, site.typed(x))) if late else lambda site, x: fail()
    monkeypatch.setitem(operators.OPERATORS, "sin", broken)
    with pytest.raises(Exception, match="a slip") as caught:
        compiled(torch.sin)(torch.ones(2))
    assert not isinstance(caught.value, Warning)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_readers_of_sixteen_bits_see_one_rounding(dtype):
    def function(x):
        y, square = x / 0.7, x * x * 300
        best = y.masked_fill(y < y.topk(2).values[:, 1:], -torch.inf)
        middle = y == y.median(1, keepdim=True).values
        exact = (x * 0.3).clamp(max=0.1) == 0.1, (x * 90.7).floor(), (x * 90.7).int()
        return best, middle, square, square.isinf(), (x * 0.01 + 1).argmax(1), *exact

    assert_like_eager(function, (torch.randn(8, 9).mul(9).to(dtype),), rtol=0.02, atol=0)


def test_a_strided_view_reads_the_storage_around_it():
    def function(x):
        y = x * 2
        return (
            x.as_strided((2, 3), (x.stride(0), 2)).sum(0),
            x[1].as_strided((2,), (1,), 1) + 1,
            y[1, 2:].as_strided((2, 2), (y.stride(0), 1)) + 1,
            y[:, 1].as_strided((3,), (1,), 2) + y.sort().values.sum(),
            torch.as_strided_scatter(y, y[0, :2], (2,), (3,)) + 1,
        )

    whole = torch.arange(50.0).view(5, 10)
    assert_like_eager(function, (whole[:3, :6],), (whole[2:, 3:9],), (whole[1:4].clone(),))


def test_a_models_example_lends_it_no_layout():
    class Framed(torch.nn.Module):
        def forward(self, a, b):
            return a.as_strided((2, 2), (a.stride(0), 2)) - b[:2, :2]

    example, a, b = torch.ones(4, 9)[1:, :4], torch.randn(3, 4), torch.randn(3, 4)
    run = tuner.compile(tuner.from_torch(Framed(), (example, example)))
    torch.testing.assert_close(torch.from_numpy(run({"a": a, "b": b})["output"]), Framed()(a, b))


def test_results_share_memory_just_where_eagers_do():
    def function(x):
        y, ranks = x + 1, x.sort().values
        views = x.diagonal(), ranks.unfold(0, 1, 1), y.view(torch.int32), y.T, y[0]
        return y, ranks, *views, *(view.clone() for view in views), y.clone(), x.clone()

    def sharing(x, results):
        places = [each.untyped_storage().data_ptr() for each in (x, *results)]
        return [places.index(place) for place in places]

    for x in (torch.randn(1, 1), torch.randn(3, 3)):
        ours, theirs = compiled(function, dynamic=False)(x), function(x)
        torch.testing.assert_close(ours, theirs)
        assert sharing(x, ours) == sharing(x, theirs)


def test_inputs_weights_and_results_can_be_resized_after_a_call():
    layer, x = torch.nn.Linear(80, 80), torch.randn(2, 80)
    results = compiled(lambda x: (layer(x), (x + 1).sort().values))(x)
    tuner.compile(tuner.from_torch(layer, (x,)))
    for tensor in (x, layer.weight, layer.bias, *results):
        tensor.untyped_storage().resize_(1 << 16)
        assert tensor.untyped_storage().nbytes() == 1 << 16


def test_an_integer_argument_may_have_any_sign():
    def function(x, n):
        return x + n, x[n % 3] * (n // 2), x[n] if -4 <= n < 4 else x * (9 // n), n * 2

    x = torch.arange(4)
    assert_like_eager(function, *((x, n) for n in (2, 3, -1, 0, -4, -7, 2**40, -(2**40))))


def test_empty_infinite_and_oblong_operands():
    def function(x, grid, nothing):
        attend = F.scaled_dot_product_attention
        return (
            *(nothing.var(), nothing.std(0), nothing.mean(0), x[0, 0, 0, :1].var()),
            F.grid_sample(1 / (x - x.max()), grid, padding_mode="border", align_corners=True),
            *(
                attend(x[:, :, :2], x, x, is_causal=True),
                attend(x, *[x[:, :, :2]] * 2, is_causal=True),
            ),
        )

    x, grid = torch.arange(16.0).view(1, 1, 4, 4) / 9, torch.tensor([[[[1, 1], [3, 0.9], [0, 0]]]])
    assert_like_eager(function, (x, grid, torch.ones(0, 2)))


def test_a_call_that_pytorch_takes_over_says_why_once(monkeypatch):
    def refuse(*_):
        raise ArgumentError("these sizes are unusual")

    monkeypatch.setattr(Executor, "sized", refuse)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for function in (torch.sin, lambda x: x.sort().values.sin()):
            fast = compiled(function)
            for x in torch.randn(2, 3):
                torch.testing.assert_close(fast(x), function(x))
    assert ["are unusual" in str(warning.message) for warning in caught] == [True, True]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_unchecked_gpus_first_result_is_compared_with_pytorchs(is_wrong, monkeypatch):
    """The CPU stands in for such a GPU, and a wrong translator for a wrong kernel."""

    def function(x):
        return x.sin() + torch.rand(4)

    monkeypatch.setattr(bound, "is_trusted", lambda target: False)
    if is_wrong:
        monkeypatch.setitem(
            operators.OPERATORS, "sin", lambda site, x: site.emit(Cos(), site.typed(x))
        )
    results, x = [], torch.randn(4)
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        for each in (function, fast := compiled(function)):
            torch.manual_seed(1)
            results.append([each(x), each(x)])
    torch.testing.assert_close(*results)
    assert ["gpu-check" in str(warning.message) for warning in caught] == [True] * is_wrong
    with torch.profiler.profile() as profile:
        fast(x)
    assert any(event.name == "aten::sin" for event in profile.events()) == is_wrong


def test_only_the_kind_of_gpu_that_passed_is_trusted(empty_cache):
    passed, other = (Target.parse(f"cuda -arch=sm_90 -model={x}-132sm") for x in ("h100", "h200"))
    assert trust.is_trusted("cpu") and not trust.is_trusted(passed)
    trust.trust(passed)
    assert trust.is_trusted(passed) and not trust.is_trusted(other)

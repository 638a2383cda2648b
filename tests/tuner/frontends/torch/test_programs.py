"""Branches, loops, recurrent layers and sizes from data compile whole, by both ways in."""

import dataclasses

import pytest

import tuner
from tuner.graph.assemble import model_of
from tuner.graph.split import SplitModel

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
from tests.tuner.frontends.torch.test_checks import Calls  # noqa: E402
from tuner.frontends.torch import bound  # noqa: E402

nn, Dim = torch.nn, torch.export.Dim
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def assert_whole(module, *calls, axis=0):
    """From `torch.export`, with that axis dynamic."""
    model = tuner.from_torch(module, calls[0], ({axis: Dim("n")},))
    assert not isinstance(model, SplitModel), model.external_steps
    run, (name,) = tuner.compile(model), model.inputs
    for x in calls:
        got = [torch.from_numpy(y) for y in run({name: x}).values()]
        want = torch.utils._pytree.tree_leaves(module(x))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.fixture
def compiled_whole(monkeypatch):
    def compile(model, target):
        assert not isinstance(model, SplitModel), model.external_steps
        return tuner.compile(model, target)

    monkeypatch.setattr(bound, "compile", compile)
    return lambda function: torch.compile(function, backend="tunebook", fullgraph=True)


def test_sizes_from_data():
    def function(x):
        kept, y = x[x[:, 0] > 0], x.clone()
        y[x[:, 0] > 0] = kept * 2
        return kept.sum(0), kept.tanh(), (x > 0.5).nonzero(), x.masked_select(x[0] > 0), y

    assert_whole(Calls(function), torch.randn(6, 3), torch.randn(9, 3), -torch.ones(2, 3))


def branching(x):
    def more(x):
        return (x @ WEIGHT.T).relu()[x[:, 0] > 0]

    return torch.cond(x.sum() > 0, more, lambda x: x.cos(), (x,)) + 1


def looping(x):
    def turn(count, y):
        return count + 1, torch.cond(y.shape[0] > 4, lambda: y * 2, lambda: y @ WEIGHT + y * 3)

    return torch.while_loop(lambda _, y: y.abs().sum() < 99, turn, (torch.tensor(0), x.abs() + 1))


WEIGHT = torch.eye(3).roll(1, 0) / 2


@pytest.mark.parametrize("function", [branching, looping])
@pytest.mark.slow
def test_regions_from_export(function):
    assert_whole(Calls(function), torch.randn(6, 3) + 1, -torch.ones(3, 3), torch.ones(5, 3) * 50)


def test_a_loop_under_torch_compile(compiled_whole):
    fast = compiled_whole(looping)
    for x in torch.ones(3, 3), torch.ones(3, 3) * 50:
        torch.testing.assert_close(fast(x), looping(x))


@pytest.mark.slow
def test_a_branch_that_cannot_be_compiled_stays_with_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: torch.linalg.inv(x).contiguous(), lambda: x * 2) + 1

    fast = torch.compile(function, backend="tunebook", fullgraph=True)
    for x in torch.eye(2) * 2, -torch.eye(2):
        torch.testing.assert_close(fast(x), function(x))


def test_where_data_cannot_steer_the_kernels_pytorch_takes_the_branch():
    """As on a GPU."""
    source = tuner.from_torch(Calls(branching), x := torch.randn(4, 3) + 1).source
    model = model_of(dataclasses.replace(source, is_straight=True, memo={}))
    assert [step.operator for step in model.external_steps] == ["higher_order.cond"]
    got = tuner.compile(model)({"x": x})["output"]
    torch.testing.assert_close(torch.from_numpy(got), branching(x))


def test_an_lstm_takes_any_length():
    module = nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True).eval()
    assert_whole(module, torch.randn(2, 7, 5), torch.randn(2, 1, 5), axis=1)


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
@pytest.mark.slow
def test_recurrent_layers_under_torch_compile(kind, compiled_whole):
    module, args = (
        getattr(nn, kind)(5, 4, bias=kind == "GRU"),
        (torch.randn(6, 2, 5), torch.randn(1, 2, 4)),
    )
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(
            compiled_whole(module)(*args), module(*args), rtol=1e-4, atol=1e-5
        )

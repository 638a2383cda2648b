"""`torch.compile`'s graphs come from the cache, and only when they are still right."""

import copy

import pytest

import tuner
from registry import Registry, dispatch

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
from tuner.frontends.torch import backend, blocks, bound  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


@pytest.fixture
def work(monkeypatch):
    """The names of the slow steps that have been taken."""
    taken = []

    def count(module, name):
        function, step = getattr(module, name), f"{module.__name__.rpartition('.')[2]}.{name}"
        monkeypatch.setattr(module, name, lambda *args: (taken.append(step), function(*args))[1])

    count(backend, "trace"), count(blocks, "trace"), count(bound, "imported")
    return taken


def started(module, work, *args, **keywords):
    """As in a new process. Whether that took no slow step, and the compiled module."""
    torch.compiler.reset()
    work.clear()
    fast = torch.compile(module, backend="tunebook", **keywords)
    torch.testing.assert_close(fast(*args), module(*args), rtol=1e-4, atol=1e-4)
    return not work, fast


def test_a_frozen_graph_is_found_for_its_own_weights_and_rebuilt_if_damaged(work, empty_cache):
    module, x = nn.Linear(96, 64), torch.randn(3, 96)

    def is_warm():
        return started(module, work, x, options={"freeze": True})[0]

    assert [is_warm(), is_warm()] == [False, True]
    module.weight.data[63, 95] += 1
    assert [is_warm(), is_warm()] == [False, True]
    for folder in ("weights", "code"):
        for path in (empty_cache / folder).iterdir():
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
        module = copy.deepcopy(module)  # It has no packed copy in memory.
        assert [is_warm(), is_warm()] == [False, True]


@pytest.mark.slow
def test_the_key_tells_constants_layouts_and_modes_apart(work):
    def scaled(factor):
        return lambda x: (x @ x.T * factor)[1:]

    x = torch.randn(4, 4)
    assert [started(scaled(n), work, x)[0] for n in (0.3, 0.3, 0.31)] == [False, True, False]
    assert not started(scaled(0.3), work, x.T)[0]
    with torch.autocast("cpu"):
        assert not started(scaled(0.3), work, torch.eye(4))[0]


def test_what_tracing_took_for_granted_is_guarded_again(work):
    def function(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v)

    def operands(keys, values):
        found = [torch.randn(1, 1, n, 4) for n in (1, keys, values)]
        [torch._dynamo.mark_dynamic(x, 2) for x in found[1:]]
        return found

    assert not started(function, work, *operands(5, 5))[0]
    is_warm, fast = started(function, work, *operands(7, 7))
    assert is_warm
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(*operands(9, 9))
        with pytest.raises(RuntimeError, match="recompile"):
            fast(*operands(9, 8))


@pytest.mark.slow
def test_a_block_is_told_of_a_graph_from_the_cache_and_new_records_are_served(work, tmp_path):
    module = nn.Sequential(nn.Linear(24, 8), nn.LeakyReLU(0.3))  # That float is dynamic at first.
    x, db = torch.randn(5, 24), Registry(tmp_path / "a.db")
    settings = {"options": {"db": db}, "dynamic": True}
    started(module, work, x, **settings)
    is_warm, fast = started(module, work, x, **settings)
    with dispatch(db) as block:
        torch.testing.assert_close(fast(x), module(x))
    assert is_warm and len(block.misses) == 1
    tuner.tune(block, db, trials=1)
    assert [started(module, work, x, **settings)[0] for _ in range(2)] == [False, True]


def test_a_graph_from_the_cache_fails_as_pytorch_does(work):
    module = nn.Embedding(7, 3)
    started(module, work, torch.tensor([1, 6]))
    is_warm, fast = started(module, work, torch.tensor([1, 6]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 7]))
    assert is_warm and not work


def test_a_users_operator_keeps_its_graph_out_of_the_cache(work):
    torch.library.define("starting::step", "(Tensor x) -> Tensor")
    torch.library.impl("starting::step", "CompositeImplicitAutograd", lambda x: x + amount[0])
    for amount in ([1], [2]):  # noqa: B007
        assert not started(lambda x: torch.ops.starting.step(x), work, torch.ones(3))[0]


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.dense, self.gain = nn.Linear(8, 8), gain
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        for _ in range(3):
            x = x + self.dense(x).tanh() * self.gain
        self.seen.add_(x.sum(0))
        return x * torch.tensor([2.0])


def test_identical_blocks_are_traced_once_and_keep_their_own_weights(work):
    module = nn.Sequential(*map(Block, (0.5, 0.5, 0.25, 0.5)))
    twin, x = copy.deepcopy(module), torch.randn(3, 8)
    torch.testing.assert_close(torch.compile(module, backend="tunebook")(x), twin(x))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert work == ["blocks.trace", "blocks.trace", "bound.imported"]  # One block, and the rest

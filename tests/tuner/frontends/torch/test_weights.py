"""A call gives the result for the weights as they are, however they were written."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest

from registry import dispatch

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def compiled(module, **options):
    return torch.compile(module, backend="tunebook", options=options)


def assert_same(fast, module, *args, why=None):
    torch.testing.assert_close(
        fast(*args), module(*args), rtol=1e-3, atol=1e-3, msg=lambda text: f"{why}: {text}"
    )


@pytest.fixture
def bindings(monkeypatch):
    """A weak reference to each model that a graph is made into."""
    from tuner.frontends.torch import backend

    made, bind = [], backend.BoundGraph

    def counted(*args):
        made.append(weakref.ref(bound := bind(*args)))
        return bound

    monkeypatch.setattr(backend, "BoundGraph", counted)
    return made


class Mixed(nn.Module):
    """Weights of each kind: prepared ones, large and small, and ones that are read in place."""

    def __init__(self, rng):
        super().__init__()
        self.conv = nn.Conv2d(32, 40, 3, bias=rng.random() < 0.5)
        self.norm, self.dense = nn.BatchNorm2d(40), nn.Linear(40, 8)
        self.table = nn.Embedding(3, 8)
        self.register_buffer("gallery", torch.randn(5, 8))
        if rng.random() < 0.5:
            self.to(memory_format=torch.channels_last)

    def forward(self, x):
        y = self.dense(self.norm(self.conv(x)).mean((2, 3)))
        return (y + self.table(torch.arange(3)).sum(0)) @ self.gallery.T


def stepped(owner, name, new, place):
    if not isinstance(old := getattr(owner, name), nn.Parameter) or old.is_inference():
        return old.copy_(new)
    old.grad = torch.empty_like(old).copy_(old - new)
    torch.optim.SGD([old], lr=1, fused=True).step()


def like_old(owner, name, new):
    return nn.Parameter(new) if isinstance(getattr(owner, name), nn.Parameter) else new


def through_numpy(owner, name, new, place):
    getattr(owner, name).detach().numpy()[place] += 2


def rows_exchanged(owner, name, new, place):
    array = getattr(owner, name).detach().numpy()
    array[[0, -1]] = array[[-1, 0]]


def swapped(owner, name, new, place):
    torch.utils.swap_tensors(getattr(owner, name), like_old(owner, name, new))


ROUTES = {
    "copy_": lambda owner, name, new, place: getattr(owner, name).copy_(new),
    "an element": lambda owner, name, new, place: getattr(owner, name)[place].add_(2),
    "an element of .data": lambda owner, name, new, place: getattr(owner, name).data[place].add_(2),
    ".data =": lambda owner, name, new, place: setattr(getattr(owner, name), "data", new),
    "assignment": lambda owner, name, new, place: setattr(owner, name, like_old(owner, name, new)),
    "load_state_dict": lambda owner, name, new, place: owner.load_state_dict({name: new}, False),
    "NumPy": through_numpy,
    "two rows exchanged": rows_exchanged,
    "swap_tensors": swapped,
    "a fused optimiser": stepped,
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(24 if metafunc.config.getoption("--long") else 2))


@pytest.mark.sampled
def test_random_changes_are_all_followed(seed):
    rng = random.Random(seed)
    with torch.inference_mode(bool(seed % 2)), torch.no_grad():
        module, x = Mixed(rng).eval(), torch.randn(2, 32, 4, 4)
        fast = compiled(module)
        assert_same(fast, module, x)
        paths = [name for name, x in module.state_dict().items() if x.is_floating_point()]
        for route in rng.sample(list(ROUTES) * 2, 2 * len(ROUTES)):
            path = rng.choice(paths + ["conv.weight"] * 2)
            where, _, name = path.rpartition(".")
            old = getattr(owner := module.get_submodule(where), name)
            new, place = torch.rand_like(old) + 0.1, tuple(map(rng.randrange, old.shape))
            del old
            ROUTES[route](owner, name, new, place)
            assert_same(fast, module, x, why=f"{path} by {route}")


@pytest.mark.parametrize("size", [3, 32 << 10, (64 << 10) + 6])
@pytest.mark.sampled
def test_a_fingerprint_covers_every_byte(size):
    from tuner.frontends.torch.fingerprint import fingerprinter

    rng = np.random.default_rng(0)
    memory = rng.integers(0, 256, size, np.uint8)
    read = fingerprinter(memory.ctypes.data, size)
    before = read()
    for place in range(size - 1, -1, -3):
        memory[place] ^= 0x80
        assert read() != before
        memory[place] ^= 0x80
    assert read() == before
    memory[3::4] ^= 0x80  # Every sign, which a plain sum would miss.
    assert read() != before or size < 4


def test_weights_at_odd_addresses_are_read_where_they_lie(monkeypatch):
    """So they are in a mapped checkpoint whose header has no padding."""
    module = nn.Sequential(nn.Conv2d(32, 40, 3), nn.Flatten(), nn.Linear(160, 24)).eval()
    for weight in module.parameters():
        memory = bytearray(b"." + weight.detach().numpy().tobytes())
        weight.data = torch.frombuffer(memory, dtype=weight.dtype, offset=1).view(weight.shape)
    fast, x = compiled(module), torch.randn(3, 32, 4, 4)
    with torch.no_grad():
        for layer in (module[0], module[2]):
            layer.weight.data.mul_(2)
            assert_same(fast, module, x)
        monkeypatch.delattr("tuner.serving.entry.Entry.run")  # Only that way copies an input.
        assert_same(fast, module, x)


def test_changing_a_products_weights_compiles_nothing(bindings):
    module, x = nn.Linear(8, 8), torch.randn(3, 8)
    fast = compiled(module)
    for each, call in [(module, fast)] * 2 + [(other := nn.Linear(8, 8), compiled(other))]:
        each.weight.data.normal_()
        assert_same(call, each, x)
    assert len(bindings) == 1


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)
        self.register_buffer("state", torch.zeros(1, 8))

    def forward(self, x):
        self.state = torch.tanh(self.cell(x + self.state))
        return self.state


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_buffer_that_forward_assigns_soon_stops_compiling(bindings, freeze, kept):
    module, x, states = Streaming(), torch.randn(1, 8), []
    fast, twin = compiled(module, freeze=freeze), copy.deepcopy(module)
    for _ in range(12):
        assert_same(fast, twin, x)
        states += [module.state] * kept
    assert len(bindings) <= (5 if freeze else 1)


@torch.inference_mode()
def test_what_one_graph_writes_the_next_reads():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(9, 4))

        def forward(self, x, row):
            self.keys[row] = x
            torch._dynamo.graph_break()
            return self.keys @ x

    fast, plain = compiled(Cache()), Cache()
    for row in torch.arange(9)[:, None]:
        assert_same(fast, plain, torch.randn(4), row)


@pytest.mark.parametrize("options", [{"freeze": True}, {"precision": "bfloat16"}, {}])
def test_weights_are_constants_only_if_frozen(options):
    with dispatch() as block:
        compiled(nn.Linear(8, 8), **options)(torch.ones(2, 8))
    assert any(x.constant for miss in block.misses for x in miss.workload.inputs) == bool(options)


def test_frozen_weights_still_follow_load_state_dict():
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = compiled(module, freeze=True)
    for _ in range(2):
        module.load_state_dict(nn.Linear(8, 8).state_dict())
        assert_same(fast, module, x)


def test_a_deleted_module_takes_its_packed_weights_with_it(bindings):
    module = nn.Sequential(nn.Linear(8, 8))
    compiled(module, freeze=True)(torch.ones(2, 8))
    assert bindings[0]() is not None
    del module
    gc.collect()
    assert bindings[0]() is None


def test_the_graphs_of_a_frozen_module_share_one_packed_copy():
    from tuner.frontends.torch import weights

    module = nn.Sequential(nn.Linear(512, 768, bias=False), nn.Linear(768, 512, bias=False))
    fast = compiled(module, freeze=True)
    for shape in [(1, 30), (1, 1), (1, 7), (3, 7)]:
        assert_same(fast, module, torch.randn(*shape, 512))
    arrays = weights._packings[module[0].weight.untyped_storage()].arrays.values()
    assert 1 <= sum(x.nbytes for x in arrays) / sum(x.nbytes for x in module.parameters()) < 1.1

"""Caches are written in place, and every tensor that the caller holds keeps its value."""

import random
import re
from pathlib import Path

import pytest

import tuner
from registry import dispatch

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
from tuner.frontends.torch.values import address_of  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def attend(keys, values, x):
    keys, values = torch.cat([keys, x], -2), torch.cat([values, x * 2], -2)
    return keys, values, torch.nn.functional.scaled_dot_product_attention(x, keys, values)


def test_a_growing_cache_stays_where_it_is_whatever_the_caller_does_with_older_ones():
    fast, rng = torch.compile(attend, backend="tunebook"), random.Random(0)
    start = [torch.randn(2, 3, 2, 4) for _ in range(2)]
    held, places = [(start, [x.clone() for x in start])], []

    def step(ours, theirs):
        x = torch.randn(2, 3, 1, 4)
        *ours, got = fast(*ours, x)
        *theirs, want = attend(*theirs, x)
        torch.testing.assert_close(got, want)
        held.append((ours, theirs))
        return address_of(ours[0])

    places = [step(*held[-1]) for _ in range(100)]
    assert len(set(places)) <= 5
    # The same from the cache, and once a dispatch block has had the graphs traced after all.
    torch.compiler.reset()
    places = [step(*held[n]) for n in (0, -1, -1, -1)]
    with dispatch():
        places += [step(*held[-1]) for _ in range(2)]
    assert len(set(places)) == 2
    for _ in range(60):
        pair, deed = rng.choice([*held[-3:], held[-1], rng.choice(held[3:])]), rng.random()
        if deed < 0.2:
            [x[0].add_(1) for x in pair]
        elif deed < 0.3:
            for x in pair:
                x[1].numpy()[0] += 1
        else:
            step(*pair)
    for ours, theirs in held:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_a_result_that_does_not_come_back_has_no_gaps():
    fast = torch.compile(lambda x, y: torch.cat([x, y], 1), backend="tunebook", dynamic=True)
    x = torch.randn(2, 3, 5)
    for _ in range(3):
        assert (x := fast(x.index_select(0, torch.tensor([1, 0])), x)).is_contiguous()


class Remembering(torch.nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 9, 4, dtype=dtype))
        self.register_buffer("values", torch.ones(2, 9, 4, dtype=dtype))
        self.register_buffer("length", torch.tensor([2]))

    def forward(self, x):
        self.keys.index_copy_(1, self.length, x)
        self.values[:, self.length] = x * 2
        self.length += 1
        return (self.keys * self.values).sum(1)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_a_cache_of_fixed_length_is_written_where_it_lies(dtype):
    module, twin = Remembering(dtype), Remembering(dtype)
    fast = torch.compile(module, backend="tunebook", options={"freeze": True})
    shared, version = module.values._lazy_clone(), module.keys._version
    for x in torch.randint(-4, 4, (6, 2, 1, 4)).to(dtype):
        torch.testing.assert_close(fast(x), twin(x))
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(x)
    twin(x)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert [e.input_shapes[0] for e in profile.events() if e.name == "aten::copy_"] == [[1]]
    assert module.keys._version > version and (shared == 1).all()
    with pytest.raises(IndexError):
        fast(x)


def test_a_module_that_changes_its_buffers_is_a_model_with_state(tmp_path):
    module, steps = Remembering(), torch.randn(3, 2, 1, 4)
    tuner.compile(tuner.from_torch(module, steps[0], outputs=["output"])).save(tmp_path / "m")
    run = tuner.load(tmp_path / "m")
    assert run.overwrites == {f"new_state.{x}": f"state.{x}" for x in ("keys", "values")}
    session = run.session()
    for twin in (module, Remembering()):
        for x in steps:
            torch.testing.assert_close(torch.from_numpy(session({"x": x})["output"]), twin(x))
        session.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wishes", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
# The recipe changes this setting. Undoing a monkeypatch of it would delete it for later tests.
@torch._dynamo.config.patch(recompile_limit=8)
def test_the_manuals_recipe_for_generate(wishes):
    transformers = pytest.importorskip("transformers", reason="it comes with the bench extra")
    page = (Path(__file__).parents[4] / "docs" / "pytorch.md").read_text("utf-8")
    recipe = {"torch": torch}
    exec("\n".join(re.findall(r"```python\n(def .*?)```", page, re.DOTALL)), recipe)
    sizes = {
        "vocab_size": 50,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 3,
        "num_heads": 2,
    }
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    model, ids = (
        transformers.T5ForConditionalGeneration(config).eval(),
        torch.randint(2, 50, (2, 6)),
    )
    wishes = wishes | {"output_logits": True, "return_dict_in_generate": True}
    want = model.generate(ids, min_new_tokens=70, max_new_tokens=70, **wishes)
    recipe["compile_for_generate"](model, freeze=True)._reorder_cache = recipe["reorder_own_tokens"]
    graphs = (counts := torch._dynamo.utils.counters["stats"])["unique_graphs"]
    got = model.generate(ids, min_new_tokens=70, max_new_tokens=70, **wishes)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert 3 <= counts["unique_graphs"] - graphs <= 4

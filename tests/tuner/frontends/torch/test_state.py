"""Caches are written in place, and every tensor that the caller holds keeps its value."""

import random

import pytest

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


def test_a_result_that_does_not_come_back_has_no_gaps():
    fast = torch.compile(lambda x, y: torch.cat([x, y], 1), backend="tunebook", dynamic=True)
    x = torch.randn(2, 3, 5)
    for _ in range(3):
        assert (x := fast(x.index_select(0, torch.tensor([1, 0])), x)).is_contiguous()

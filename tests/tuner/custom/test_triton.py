"""`triton_autotune` beside Triton's own decorator, under its interpreter."""

import pytest
import torch

import tuner
from registry import Registry, dispatch
from registry.errors import ArgumentError

triton = pytest.importorskip("triton", reason="Triton comes with the bench extra")
tl = triton.language


@pytest.fixture
def count(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    @triton.jit
    def count(total, n, BLOCK: tl.constexpr):
        places = tl.arange(0, BLOCK)
        tl.store(total + places, tl.load(total + places, places < n) + 1, places < n)

    return count


def once(call, quantiles):
    call()
    return [1.0] * 3


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": n}, **options) for n in blocks]


def halve(arguments):
    arguments["total"].mul_(0.5)


def adjusting(configs, arguments, **keywords):
    configs[-1].num_stages = 1
    return configs[-1:]


OPTIONS = {
    "adjusted": lambda: (configs(8, 16, pre_hook=halve), {"early_config_prune": adjusting}),
    "replaced": lambda: (
        configs(8, 16),
        {"early_config_prune": lambda *_, **__: configs(32, pre_hook=halve)},
    ),
    "modelled": lambda: (configs(8, 16, 32), {"perf_model": lambda **x: -x["BLOCK"], "top_k": 1}),
    "one hook of two": lambda: (
        configs(8, maxnreg=64, pre_hook=halve) + configs(8, pre_hook=halve),
        {"early_config_prune": lambda configs, *_, **__: configs[:1]},
    ),
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_launch_is_as_tritons(count, options):
    def launched(autotune):
        given, prune = options()
        kernel, total = autotune(given, ["n"], prune)(count), torch.full((8,), 10.0)
        kernel[(1,)](total, 8)
        return total.tolist(), kernel.best_config

    theirs = launched(triton.autotune)
    assert launched(tuner.triton_autotune) == theirs
    with Registry(":memory:") as db, dispatch(db, on_miss=tuner.tune_on_miss(db)):
        assert launched(tuner.triton_autotune) == theirs


def test_a_warm_up_neither_launches_nor_tunes(count):
    kernel, total = tuner.triton_autotune(configs(8, 16), ["n"])(count), torch.zeros(8)
    kernel.run(total, 8, grid=(1,), warmup=True)
    with Registry(":memory:") as db, dispatch(db, on_miss=tuner.tune_on_miss(db)):
        kernel.run(total, 8, grid=(1,), warmup=True)
        assert len(kernel.warmup(total, 8, grid=(1,))) == 2
        assert not total.any() and not list(db.find())


def test_hooks_and_resets_leave_what_tritons_do_and_hide_no_wrong_result(count):
    def launched(autotune, blocks, **options):
        total = torch.full((8,), 10.0)
        autotune(configs(*blocks), ["n"], do_bench=once, **options)(count)[(1,)](total, 8)
        return total.tolist()

    seen = set()
    hooks = {
        "pre_hook": lambda arguments, reset_only=False: arguments["total"].fill_(3),
        "post_hook": lambda arguments, exception: seen.add(arguments["total"].zero_().numel()),
    }
    for options, value in (({"reset_to_zero": ["total"]}, 1), (hooks, 4)):
        assert launched(triton.autotune, (8, 16), **options) == [value] * 8
        seen.clear()
        with Registry(":memory:") as db, dispatch(db, on_miss=tuner.tune_on_miss(db)):
            assert launched(tuner.triton_autotune, (8, 4), **options) == [value] * 8
            assert [x.config["BLOCK"] for x in db.find() if x.status == "wrong"] == [4]
    assert seen == {8}


def test_no_configurations_and_mistakes(count):
    total = torch.zeros(8)
    tuner.triton_autotune([], ["n"])(count)[(1,)](total, 8, BLOCK=8)
    assert total.tolist() == [1] * 8
    with pytest.raises(ArgumentError, match="restore_value names 'sum'"):
        tuner.triton_autotune(configs(8), ["n"], restore_value=["sum"])(count)
    with pytest.raises(ArgumentError, match="leaves count no configuration"):
        prune = {"early_config_prune": lambda *_, **__: []}
        tuner.triton_autotune(configs(8, 16), ["n"], prune)(count)[(1,)](total, 8)

"""`torch.compile(module, backend="tunebook")` as its user meets it."""

import copy
import threading
import warnings

import pytest

import tuner
from registry import Registry, TunebookError, dispatch

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).eval()


def compiled(module, **keywords):
    return torch.compile(module, backend="tunebook", **keywords)


def assert_same(fast, module, *args, tolerance=1e-4):
    torch.testing.assert_close(fast(*args), module(*args), rtol=tolerance, atol=tolerance)


def kinds(block):
    return {answer.kind for answer in block.resolutions}


def test_entering_a_block_again_brings_new_records_into_use(tmp_path):
    module, x = mlp(), torch.randn(5, 16)
    fast, block = compiled(module), dispatch(db := Registry(tmp_path / "a.db"))
    with block:
        assert_same(fast, module, x)
    assert len(block.misses) == 2
    tuner.tune(block, db, trials=2)
    for again in (dispatch(db), dispatch(db)):
        with again:
            assert_same(fast, module, x)
        assert kinds(again) == {"exact"}
    assert_same(fast, module, x)
    with dispatch() as outer:
        assert_same(compiled(module, options={"db": tmp_path / "a.db"}), module, x)
    assert kinds(outer) == {"exact"}


def test_a_dynamic_size_is_compiled_once_and_tuned_as_it_came():
    module, db = mlp(), Registry(":memory:")
    fast = compiled(module, dynamic=True)
    with dispatch(db) as block:
        assert_same(fast, module, torch.randn(7, 16))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(fast, module, torch.randn(40, 16))
    results = tuner.tune(block, db, trials=1)
    assert sorted(r.task.workload.outputs[0].shape for r in results) == [
        (rows, width) for rows in (7, 40) for width in (8, 32)
    ]
    with dispatch(db) as block:
        assert_same(fast, module, torch.randn(23, 16))
    assert not block.misses and "exact" in kinds(block)


def test_a_call_that_needs_gradients_runs_in_pytorch_and_says_so_once():
    module, x = mlp(), torch.randn(3, 16)
    fast, twin = compiled(module), copy.deepcopy(module)
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="default") as caught:
        for each in (fast, twin):
            for rows in (x, x, x[:2]):
                each(rows).sum().backward()
    assert ["needs gradients" in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(module[0].weight.grad, twin[0].weight.grad)
    with torch.inference_mode(), dispatch() as block:
        assert_same(fast, module, x)
    assert block.misses


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "float16", "option"])
def test_sixteen_bits(how):
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 16), mlp())
    dtype = getattr(torch, how, torch.float32) if "float" in how else torch.float32
    module, x = module.to(dtype), torch.randn(2, 4, 5, 5, dtype=dtype)
    fast = compiled(
        module, options={"precision": "bfloat16"} if how == "option" else {"freeze": True}
    )
    with torch.autocast("cpu", enabled=how == "autocast"), dispatch() as block:
        assert_same(fast, module, x, tolerance=2e-2)
    inputs = [x for miss in block.misses for x in miss.workload.inputs]
    weights = {x.dtype for x in inputs if x.constant and len(x.shape) > 1 and 1 not in x.shape}
    assert weights == {"float16" if how == "float16" else "bfloat16"}


def test_layouts_views_and_changed_arguments_are_as_in_pytorch():
    def f(x, total):
        total += x.sum(1)
        y = x * 2
        return y, y[:, 1:], x.transpose(1, 2), y.permute(3, 2, 1, 0).sin(), x.shape[0] * 2

    fast = compiled(f)
    for x in (
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(2, 6, 4, 5)[:, ::2],
    ):
        totals = torch.ones(2, 2, 4, 5)
        ours, theirs = fast(x, totals[0]), f(x, totals[1])
        torch.testing.assert_close(ours, theirs, check_stride=True)
        torch.testing.assert_close(*totals)
        assert (
            ours[1].data_ptr() == ours[0][:, 1:].data_ptr() and ours[2].data_ptr() == x.data_ptr()
        )


def test_sizes_from_data_are_dimensions_of_the_kernels_after_them():
    module = mlp()

    def f(x):
        best = x[x[:, 0] > 0].sort(1).values
        return module(best), torch.fft.rfft(x).abs() + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), dispatch() as block:
        fast = compiled(f, fullgraph=True)
        for shift in (0, -9, 9):
            assert_same(fast, f, torch.randn(12, 16) + shift)
    assert any([12] in [[*x.values()] for x in block.sizes_called(miss)] for miss in block.misses)


def test_random_numbers_are_pytorchs_own():
    def f(x):
        return x + torch.rand(4) * torch.randn(4)

    results = []
    for each in (compiled(f), f):
        torch.manual_seed(1)
        results.append([each(torch.ones(4)) for _ in range(2)])
    torch.testing.assert_close(*results)


def test_a_bad_index_is_pytorchs_error():
    fast = compiled(nn.Embedding(5, 4))
    fast(torch.tensor([1, 4]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))


def test_threads_may_call_at_once():
    module, inputs, results = nn.Linear(256, 256), torch.randn(4, 64, 256), {}
    fast = compiled(module)
    fast(inputs[0])

    @torch.no_grad()
    def work(n):
        results[n] = [fast(inputs[n]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for n, x in enumerate(inputs):
        torch.testing.assert_close(results[n], [module(x)] * 20, rtol=1e-4, atol=1e-4)


def test_inductors_modes_are_taken():
    assert_same(compiled(module := mlp(), mode="reduce-overhead"), module, torch.ones(1, 16))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trials": 3}, "no option 'trials'"),
        ({"precision": "fp8"}, "'fp8'"),
        ({"freeze": "no"}, "True or False, not 'no'"),
        ({"precision": "int8", "freeze": False}, "needs them frozen"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(Exception, match=words) as caught:
        compiled(mlp(), options=options)(torch.ones(1, 16))
    assert isinstance(caught.value.inner_exception, TunebookError)

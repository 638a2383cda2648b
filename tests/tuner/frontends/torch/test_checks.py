"""What PyTorch checks of sizes and data, a compiled graph and a model check too."""

import numpy as np
import pytest

import tuner
from registry import TunebookError, dispatch
from registry.errors import ArgumentError
from tuner.graph.split import SplitModel
from tuner.reference.samples import sample_inputs

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
F, Dim = torch.nn.functional, torch.export.Dim
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def model_of(function, x, dims=None):
    return tuner.from_torch(Calls(function), (x,), dims and (dims,))


TABLE = torch.arange(12.0).view(4, 3)
# A function of some integers, and one of those that it refuses.
ON_DATA = {
    "embedding": (lambda i: F.embedding(i, TABLE), -1),
    "index_select": (lambda i: TABLE.index_select(1, i), -2),
    "gather": (lambda i: TABLE.gather(0, i.expand(3, 3).T), -4),
    "unused row": (lambda i: torch.where(i < 4, TABLE[i, 0], 0), 4),
    "cross_entropy": (lambda i: F.cross_entropy(TABLE[:3], i), -1),
    "one_hot": (lambda i: F.one_hot(i, 3), 3),
    "floor_divide": (lambda i: 7 // i, 0),
    "remainder": (lambda i: 7 % i + torch.fmod(i + 3, i), 0),
    "assertion": (lambda i: (torch._assert_async(i.sum() < 9, "too much"), i + 1)[1], 9),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ON_DATA)
def test_bad_data_is_pytorchs_own_error(name):
    function, bad = ON_DATA[name]
    fast, good = torch.compile(function, backend="tunebook"), torch.tensor([1, 2, 1])
    with dispatch() as block:
        torch.testing.assert_close(fast(good), function(good))
    assert block.misses
    errors = []
    for each in (function, fast):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            each(torch.tensor([1, bad, 1]))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_checks_on_data_can_be_tuned_saved_and_named(tmp_path):
    def function(i):
        torch._assert_async((i != 3).all(), "three is reserved")
        return F.embedding(i, TABLE).sum(1) + 6 // (i - 2)

    model = model_of(function, torch.tensor([0, 1]), {0: Dim("n")})
    for task in model.tasks:
        sample_inputs(task.workload.bind(**dict.fromkeys(task.workload.dims, 5)))  # As tuning does
    tuner.compile(model).save(tmp_path / "m")
    run = tuner.load(tmp_path / "m")
    for good in (torch.tensor([1, 0, 1]), torch.zeros(0, dtype=torch.int64)):
        np.testing.assert_array_equal(run({"x": good})["output"], function(good))
    for bad, words in ((3, "^three is reserved$"), (-1, "or negative"), (2, "by zero")):
        with pytest.raises(ArgumentError, match=words):
            run({"x": np.array([0, bad])})


def test_a_check_beside_an_external_step():
    def function(x):
        return torch.linalg.inv(x * 2) + 1

    model = tuner.compile(model_of(function, torch.eye(2)))
    for run in (torch.compile(function, backend="tunebook"), lambda x: model({"x": x})["output"]):
        np.testing.assert_allclose(run(torch.eye(2)), np.eye(2) / 2 + 1)
        with pytest.raises(torch.linalg.LinAlgError):
            run(torch.zeros(2, 2))


def test_a_number_from_data_is_checked_and_computed_with():
    def function(x):
        count = x[x > 0].shape[0]
        torch._check(count >= 2)
        torch._check(x.long().max().item() == 3)
        return x / count + x.unique().numel()

    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings):
        fast = torch.compile(function, backend="tunebook", fullgraph=True)
        for x in torch.tensor([[3.0, 1, 1], [0, 2, 3]]):
            torch.testing.assert_close(fast(x), function(x))
        for x in torch.tensor([[3.0, 0, 0], [4, 1, 1]]):
            with pytest.raises(RuntimeError):
                fast(x)


# A function, the size that it is traced at, one at which that graph holds, and one where not.
ON_SIZES = {
    "multiple": (lambda x: x * 2 if x.shape[0] % 3 else x * 3, 6, 9, 4),
    "either": (lambda x: x * 2 if (x.shape[0] < 4) | (x.shape[0] > 7) else -x, 8, 9, 5),
    "unequal": (lambda x: x * 2 if x.shape[0] != x.shape[1] else -x, 4, 1, 2),
    "fraction": (lambda x: x * 2 if x.shape[0] / 3 > 1.5 else -x, 6, 5, 4),
    "external": (lambda x: x.sort(0).values * (2 if x.shape[0] > 4 else 3), 6, 5, 4),
    "one": (lambda x: -x if x.shape[0] == 1 else x - x.mean(0), 4, 2, 1),
    "none": (lambda x: x.sum() if x.numel() else x.sum() + 1, 4, 1, 0),
    "at least one": (lambda x: x.sum() / max(x.shape[0], 1), 4, 1, 0),
    "squeeze": (lambda x: x.squeeze().sum(0), 4, 2, 1),
    "slice": (lambda x: x[:2].sum() / x[:2].shape[0], 4, 2, 1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ON_SIZES)
def test_a_model_refuses_sizes_at_which_its_module_goes_another_way(name, tmp_path):
    function, traced, good, bad = ON_SIZES[name]
    model = model_of(function, torch.randn(traced, 2), {0: Dim.AUTO})
    runs = [tuner.compile(model)]
    assert isinstance(model, SplitModel) == (name in ("external", "fraction"))
    if not isinstance(model, SplitModel):
        runs[0].save(tmp_path / "m")
        runs.append(tuner.load(tmp_path / "m"))
    for run in runs:
        x = torch.randn(good, 2)
        np.testing.assert_allclose(run({"x": x})["output"], function(x), atol=1e-5)
        with pytest.raises(ArgumentError, match=r"torch\.export"):
            run({"x": torch.randn(bad, 2)})


def test_a_question_that_changes_nothing_leaves_a_size_of_one_open():
    def function(x, masked=False):
        row = x[:1] if x.shape[0] == 1 else x[:1].expand(x.shape[0], -1)
        return x.tril() if x.shape[0] > 1 and masked else x + row

    run = tuner.compile(model_of(function, torch.ones(3, 2), {0: Dim("n")}))
    assert run({"x": torch.ones(1, 2)})["output"].tolist() == [[2, 2]]


def test_the_range_and_the_form_of_a_dimension_are_checked():
    dims = {0: 2 * Dim("half", min=3, max=5)}
    run = tuner.compile(model_of(lambda x: x + 1, torch.ones(8), dims))
    assert run({"x": torch.ones(10)})["output"].tolist() == [2] * 10
    for size in (4, 7, 12):
        with pytest.raises(ArgumentError, match=r"torch\.export"):
            run({"x": torch.ones(size)})


def test_a_dynamic_number_is_refused_in_words():
    with pytest.raises(TunebookError, match="'x' is a dynamic number"):
        tuner.from_torch(Calls(lambda n: torch.ones(2) * n), (3,), (Dim.DYNAMIC,))

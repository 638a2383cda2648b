"""ONNX's own node cases. `pytest --long -s -k all_node_cases` counts them all."""

import collections
import copy
import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import tuner
from registry.errors import ModelError
from registry.workload.scalar.dtypes import DTYPES, SMALL_TYPES, is_half
from tuner.frontends.onnx.file import OLDEST_OPSET
from tuner.frontends.onnx.operators import supported

# The forms that docs/reference/models.md lists as refused. Any other refusal fails.
_ANYWHERE = "the element type .* is not supported|an input must be a tensor"
_LIMITS = {
    "BatchNormalization": "training_mode",
    "Dropout": "training mode",
    "MaxUnpool": "a window of 4 axes",
}
# It counts as padding the cells that ceil_mode adds. ONNX Runtime and PyTorch do not, nor do we.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_RANDOM = "test_bernoulli"  # They expect the numbers that NumPy happened to draw.
_QUICK = 3  # Cases for each operator, without --long
# Some of those that load by the bodies which ONNX gives them.
BY_BODY = ["CausalConvWithState", "HannWindow", "SoftmaxCrossEntropyLoss", "SwiGLU"]


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [x for x in found if x.name != _DISPUTED and not x.name.startswith(_RANDOM)]


@functools.cache
def cases():
    """By operator."""
    found = collections.defaultdict(list)
    for case in (x for x in all_cases() if "_expanded" not in x.name):
        found[case.model.graph.node[0].op_type].append(case)
    return dict(found)


def _array(value):
    if isinstance(value, list):
        return list(map(_array, value))
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def loaded(case):
    """The cases pass axes and scales as inputs, where an exported model has constants."""
    model = copy.deepcopy(case.model)
    names = [value.name for value in model.graph.input]
    inputs = dict(zip(names, map(_array, case.data_sets[0][0]), strict=True))
    # No operator whose newest version is older than this changed its meaning since.
    for entry in (x for x in model.opset_import if not x.domain):
        entry.version = max(entry.version, OLDEST_OPSET)
    while True:
        try:
            return model, tuner.load_onnx(model), inputs
        except ModelError as error:
            needs = re.search(r"(\w+): input (\d+) must be a constant", str(error))
            nodes = (x for x in model.graph.node if needs and x.op_type == needs[1])
            given = (name for x in nodes for name in x.input[int(needs[2]) :][:1] if name in inputs)
            if (name := next(given, None)) is None:
                raise
        model.graph.initializer.append(numpy_helper.from_array(np.array(inputs.pop(name)), name))


def _assert_close(result, expected):
    if expected is None or isinstance(expected, list):
        assert type(result) is type(expected)
        for pair in zip(result or (), expected or (), strict=True):
            _assert_close(*pair)
        return
    assert result.dtype == expected.dtype
    if is_half(result.dtype.name):  # The cases round after each step, and we at the end.
        step = DTYPES[result.dtype.name].tolerance
        np.testing.assert_allclose(
            result.astype("f"), expected.astype("f"), step, step / 2, strict=True
        )
    elif result.dtype.name in SMALL_TYPES:
        np.testing.assert_array_equal(result.astype("f"), expected.astype("f"), strict=True)
    elif result.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, 1e-3, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


def _checked(case):
    """Whether it ran as it is, with no input made a constant."""
    _, model, inputs = loaded(case)
    results = tuner.compile(model)(inputs).values()
    try:
        for result, expected in zip(results, map(_array, case.data_sets[0][1]), strict=True):
            _assert_close(result, expected)
    except AssertionError as error:
        raise AssertionError(f"{case.name}: {error}") from None
    return len(inputs) == len(case.data_sets[0][0])


@pytest.mark.parametrize("op", [*(x for x in supported() if "." not in x), *BY_BODY])
@pytest.mark.sampled
def test_node_cases(op, long):
    """Operators that have none are tested in `test_contrib.py` and `test_forms.py`."""
    own, refused = cases().get(op, []), {}
    chosen = own if long else own[:: len(own) // _QUICK + 1]
    for case in chosen:
        try:
            _checked(case)
        except ModelError as error:
            refused[case.name] = str(error)
    known = f"{_ANYWHERE}|{_LIMITS.get(op, _ANYWHERE)}"
    assert not {name: text for name, text in refused.items() if not re.search(known, text)}
    assert len(refused) < len(chosen) or not own


@pytest.mark.slow
def test_all_node_cases():
    counts = collections.Counter()
    for case in all_cases():
        try:
            counts["as they are" if _checked(case) else "with constant axes or scales"] += 1
        except ModelError:
            counts["refused"] += 1
    print(dict(counts))
    assert counts["as they are"] >= 1750

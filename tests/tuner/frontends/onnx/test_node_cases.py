"""ONNX's own node tests, for every operator that the importer claims."""

import copy
import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

import tuner
from registry.errors import ModelError
from registry.workload.scalar.dtypes import DTYPES, is_half
from tuner.frontends.onnx.file import OLDEST_OPSET
from tuner.frontends.onnx.operators import supported

# The forms that docs/models.md lists as refused. Any other refusal fails.
_ANYWHERE = "the element type .* is not supported|an input must be a tensor"
_LIMITS = {
    "BatchNormalization": "training_mode",
    "Dropout": "training mode",
    "GridSample": "cubic|reflection",
    "MaxPool": "its output \\d",
    "QuantizeLinear": "to four bits",
    "Resize": "antialias|tf_crop_and_resize|keep_aspect_ratio_policy",
    "RoiAlign": "mode",
}
# It counts as padding the cells that ceil_mode adds. ONNX Runtime and PyTorch do not, nor do we.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# ONNX has no cases for ONNX Runtime's own operators: `test_contrib.py` compares those with it.
STANDARD = [op for op in supported() if "." not in op and op != "SimplifiedLayerNormalization"]


@functools.cache
def cases():
    modules = {m.name.replace("_", ""): m.name for m in pkgutil.iter_modules(node_cases.__path__)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Importing a module builds its cases, and those of other operators take long.
        for name in map(str.lower, STANDARD):
            module = modules.get(name) or modules.get(f"{name}op") or modules[f"{name}norm"]
            importlib.import_module(f"{node_cases.__name__}.{module}")
    found = {op: [] for op in STANDARD}
    for case in node_cases._NodeTestCases:
        op = case.model.graph.node[0].op_type
        if op in found and "_expanded" not in case.name and case.name != _DISPUTED:
            found[op].append(case)
    return found


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def loaded(case):
    """The cases pass shapes and axes as inputs, where an exported model has constants."""
    model = copy.deepcopy(case.model)
    names = [value.name for value in model.graph.input]
    inputs = dict(zip(names, map(_array, case.data_sets[0][0]), strict=True))
    # No operator whose newest version is older than this changed its meaning since.
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
    while True:
        try:
            return model, tuner.load_onnx(model), inputs
        except ModelError as error:
            if not (needs := re.search(r"input (\d+) must be a constant", str(error))):
                raise
        name = model.graph.node[0].input[int(needs[1])]
        model.graph.initializer.append(numpy_helper.from_array(np.array(inputs.pop(name)), name))


def _assert_close(result, expected):
    assert result.dtype == expected.dtype
    if is_half(result.dtype.name):  # The cases round after each step, and we at the end.
        step = DTYPES[result.dtype.name].tolerance
        np.testing.assert_allclose(
            result.astype("f"), expected.astype("f"), step, step / 2, strict=True
        )
    elif result.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, 1e-3, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("op", sorted(STANDARD))
@pytest.mark.halved
def test_node_cases(op):
    passed, failures = 0, []
    for case in cases()[op]:
        try:
            _, model, inputs = loaded(case)
            results = tuner.compile(model)(inputs).values()
            for result, expected in zip(results, map(_array, case.data_sets[0][1]), strict=True):
                _assert_close(result, expected)
            passed += 1
        except ModelError as error:
            if not re.search(f"{_ANYWHERE}|{_LIMITS.get(op, _ANYWHERE)}", str(error)):
                failures.append(f"{case.name}: {str(error).split(':', 2)[-1]}")
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)
    assert passed

"""How far a runtime is from the truth, on a model whose roundings let right results differ.

Where values are rounded to a few bits, the order of a sum moves some by a whole step, and later
layers multiply those. So the truth is taken to be the mean of several runs of the file, each with
its weights moved a little so that the roundings fall differently.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from registry.workload.scalar.dtypes import is_float
from tuner.reference.compare import output_error
from tuner.runtime.memory import Array

Outputs = Sequence[Array]

_RUNS, _MOVE = 5, 1e-3
_MOST_OF_A_SETTING = 8  # Elements. An exponent or a factor for a shape must stay as it is.
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def truth_of(path: str, run: Callable[[Path], Outputs]) -> tuple[Outputs, list[Outputs]]:
    """The mean outputs over runs that round differently, and those runs. `run` runs a file."""
    rng, runs = np.random.default_rng(0), []
    for _ in range(_RUNS):
        model = onnx.load(path)
        for tensor in _weights(model.graph, set()):
            weight = numpy_helper.to_array(tensor)
            factors = 1 + _MOVE * rng.uniform(-1, 1, weight.shape)
            with np.errstate(over="ignore"):  # A mask may hold the largest float.
                moved = np.asarray(weight * factors).astype(weight.dtype)
            moved = np.where(np.isfinite(moved), moved, weight)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        with tempfile.TemporaryDirectory() as folder:
            is_large = sum(len(x.raw_data) for x in model.graph.initializer) > 1 << 30
            onnx.save(model, copy := Path(folder, "moved.onnx"), save_as_external_data=is_large)
            runs.append(run(copy))
    means = [
        np.asarray(np.mean(each, 0, np.float64)) if is_float(each[0].dtype.name) else each[0]
        for each in zip(*runs, strict=True)
    ]
    return means, runs


def excess(ours: Outputs, truth: Outputs, right: Sequence[Outputs]) -> str | None:
    """What is wrong with `ours`, if an output is much further from the truth than `right` ones."""
    for place, (got, want) in enumerate(zip(ours, truth, strict=True)):
        if got.shape != want.shape:
            return f"output {place} has the shape {list(got.shape)}, and not {list(want.shape)}"
        usual = max(output_error(each[place], want) for each in right)
        # A few elements can be far off by chance, and one integer among them always can.
        chance = 1 / math.sqrt(want.size or 1)
        floor = _MOVE if is_float(want.dtype.name) else chance
        if not (error := output_error(got, want)) <= (2 + 4 * chance) * usual + floor:
            return (
                f"output {place} has an error of {error:.2%}, where rounding explains {usual:.2%}"
            )
    return None


def _weights(graph: onnx.GraphProto, outer_scales: set[str]) -> Iterator[TensorProto]:
    """The float constants that are large, or are scales of quantised values."""
    quantised = (x for x in graph.node if "uantize" in x.op_type or x.op_type[0] == "Q")
    scales = outer_scales | {name for node in quantised for name in node.input}
    named = [(tensor.name, tensor) for tensor in graph.initializer]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _weights(attribute.g, scales)
            elif node.op_type == "Constant" and attribute.HasField("t"):
                named.append((node.output[0], attribute.t))
    for name, tensor in named:
        is_large = math.prod(tensor.dims) > _MOST_OF_A_SETTING
        if tensor.data_type in _FLOATS and (is_large or name in scales):
            yield tensor

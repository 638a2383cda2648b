"""ONNX's protobuf messages, and the values that they hold."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.errors import ModelError
from registry.workload.scalar.dtypes import is_half
from tuner.runtime.memory import Array

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto

_SCHEMA = "onnx.onnx_ml_pb2"
# The field that holds an attribute's value, by AttributeProto.AttributeType.
_SINGLE = {1: "f", 2: "i", 3: "s", 4: "t", 13: "tp"}
_REPEATED = {6: "floats", 7: "ints", 8: "strings"}
# The field that holds a tensor's elements if they are not raw. Smaller integers are in int32_data.
_ELEMENTS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_ELEMENTS |= dict.fromkeys(("uint32", "uint64"), "uint64_data")


def parsed(message: bytes) -> ModelProto:
    schema = _schema()
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    try:
        model: ModelProto = schema.ModelProto.FromString(message)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError("it is damaged, or is not an ONNX model") from None
    return model


@functools.cache
def _schema() -> Any:
    """The generated module alone: importing all of `onnx` takes longer than loading a model."""
    package = importlib.util.find_spec("onnx")
    if package is None:
        raise ModelError("reading ONNX needs the onnx package: pip install 'tunebook[onnx]'")
    spec = importlib.machinery.PathFinder.find_spec(_SCHEMA, package.submodule_search_locations)
    if "onnx" in sys.modules or spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    # Protobuf's pool takes one schema twice, so a later `import onnx` gets these same classes.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def attribute_value(attribute: AttributeProto) -> Any:
    """None for a kind other than numbers, strings, a tensor and a type."""
    if attribute.type in _REPEATED:
        return list(getattr(attribute, _REPEATED[attribute.type]))
    value = getattr(attribute, _SINGLE[attribute.type]) if attribute.type in _SINGLE else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def elements(tensor: TensorProto, dtype: str) -> Array:
    """The values of a tensor that are in its own message."""
    try:
        if tensor.HasField("raw_data"):
            flat = np.frombuffer(tensor.raw_data, np.dtype(dtype).newbyteorder("<"))
        else:
            given = getattr(tensor, _ELEMENTS.get(dtype, "int32_data"))
            flat = np.array(given, dtype if dtype == "uint64" else None)
            flat = flat.astype(np.uint16).view(dtype) if is_half(dtype) else flat
        return flat.astype(dtype).reshape(tuple(tensor.dims))
    except ValueError:
        raise misfit(tensor) from None


def misfit(tensor: TensorProto) -> ModelError:
    return ModelError(f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}")

"""Reads an ONNX file as plain nodes and constants."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.dtypes import SMALL_TYPES
from registry.workload.scalar.index import Extent
from registry.workload.validate import valid_shape
from tuner.frontends.onnx.messages import attribute_value, elements, misfit, parsed
from tuner.frontends.onnx.node import SMALL_DTYPES, Branch, OnnxNode, any_dtype_named, dtype_named
from tuner.frontends.onnx.weights import Span, WeightFile, without_weights
from tuner.graph.data import SMALL, Data, as_view, folded
from tuner.graph.operators.narrow.blocked import unpacked
from tuner.graph.small_types import values_of
from tuner.graph.tensors import derived, weight
from tuner.graph.view import View
from tuner.runtime.memory import Array
from tuner.serving.containers import PRESENT, SHAPES

if TYPE_CHECKING:
    import onnx

OLDEST_OPSET = 7
# A later version may give an operator another meaning. `test_schemas.py` says when one is out.
NEWEST_OPSETS = {"": 29, "ai.onnx": 29, "com.microsoft": 1}
_MOST_HELD_OPEN = 16
_STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class Network:
    """`refused` has the inputs and constants that cannot be held, each with the reason.

    `dims` has an identifier for each dimension, by its name in the file. `unread` gives the message
    of each constant whose type we lack, and `header` is the model's own without its large weights.
    `dtypes` has the source's types for some values, which we may hold in wider ones.
    `beside` finds the bytes of a tensor that has external data.
    """

    opset: int
    inputs: dict[str, Tensor]
    outputs: list[str]
    constants: dict[str, Data]
    nodes: list[OnnxNode]
    refused: dict[str, str]
    dims: dict[str, str] = field(default_factory=dict)
    unread: dict[str, Callable[[], Any]] = field(default_factory=dict)
    header: Any = None
    dtypes: dict[str, str] = field(default_factory=dict)
    beside: Any = None
    file: WeightFile = field(kw_only=True)


def read_network(file: WeightFile) -> Network:
    message, spans = without_weights(file)
    model = parsed(message)
    if not model.ir_version or not model.graph.output:
        raise ModelError("it is not an ONNX model: it has no graph with outputs")
    placed = {model.graph.initializer[n].name: span for n, span in spans.items()}
    return network_of(model, file, placed)


def network_of(model: onnx.ModelProto, file: WeightFile, placed: Mapping[str, Span]) -> Network:
    """`placed` says where in the file the initializers lie whose bytes the model lacks."""
    opset = _opset(model)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)

    graph, reader = model.graph, _Reader(file)
    tensors, nodes = _contents(graph, reader)
    outputs = [output.name for output in graph.output]
    network = Network(
        opset, {}, outputs, {}, nodes, {}, header=model, beside=reader.beside, file=file
    )
    for name, tensor in tensors.items():
        try:
            dtype = dtype_named(tensor.data_type)
        except ModelError as error:
            network.unread[name] = functools.partial(reader.message, tensor, placed.get(name))
            if tensor.data_type in SMALL_DTYPES:
                network.constants[name] = reader.widened(tensor, placed.get(name))
                network.dtypes[name] = SMALL_DTYPES[tensor.data_type]
            else:
                network.refused[name] = str(error)
        else:
            network.constants[name] = reader.constant(tensor, dtype, placed.get(name))
    for value in graph.input:
        try:
            if value.name not in tensors:
                network.inputs.update(_parts(value.name, value.type, network.dims))
        except ModelError as error:
            network.refused[value.name] = str(error)
    return network


def _opset(model: onnx.ModelProto) -> int:
    """That of the standard operators."""
    if not model.opset_import:
        raise ModelError("it is cut short: it names no opset")
    remedy = "export it again, or convert it with onnx.version_converter"
    for entry in (x for owner in (model, *model.functions) for x in owner.opset_import):
        if entry.version > (newest := NEWEST_OPSETS.get(entry.domain, entry.version)):
            raise ModelError(
                f"it has opset {entry.version}{entry.domain and f' of {entry.domain}'}, "
                f"and the newest supported is {newest}: upgrade tunebook, {remedy}"
            )
    opset: int = next(
        (x.version for x in model.opset_import if x.domain in _STANDARD), OLDEST_OPSET
    )
    if opset < OLDEST_OPSET:
        raise ModelError(
            f"it has opset {opset}, and the oldest supported is {OLDEST_OPSET}: {remedy}"
        )
    return opset


def _dim(text: str, known: dict[str, str]) -> Extent:
    """A name in the file becomes an identifier that no other name has."""
    if text not in known:
        stem = "".join(c if f"_{c}".isidentifier() else "_" for c in text[:200])
        stem = stem if stem.isidentifier() else f"_{stem}"
        numbered = (f"{stem}_{n}" for n in itertools.count(2))
        known[text] = next(x for x in itertools.chain([stem], numbered) if x not in known.values())
    return te.dim(known[text])


def _parts(name: str, kind: onnx.TypeProto, dims: dict[str, str]) -> dict[str, Tensor]:
    """The tensors of an input, of which a sequence or an optional has several."""
    if kind.HasField("optional_type"):
        flag = Tensor("", (), "bool")
        return _parts(name, kind.optional_type.elem_type, dims) | {name + PRESENT: flag}
    if not (items := kind.sequence_type.elem_type).HasField("tensor_type"):
        return {name: _input(name, kind.tensor_type, dims)}
    count, length = (_dim(f"{name}_{size}", dims) for size in ("elements", "length"))
    has_rank = items.tensor_type.HasField("shape")
    rank = len(items.tensor_type.shape.dim) if has_rank else _dim(f"{name}_rank", dims)
    flat = Tensor("", (count,), dtype_named(items.tensor_type.elem_type))
    return {name: flat, name + SHAPES: Tensor("", (length, rank), "int64")}


def _input(name: str, kind: onnx.TypeProto.Tensor, dims: dict[str, str]) -> Tensor:
    if not kind.HasField("shape"):
        raise ModelError("an input must be a tensor with a known number of axes")
    shape: list[Extent] = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else _dim(str(size.dim_param).strip("?") or f"{name}_{axis}", dims)
        for axis, size in enumerate(kind.shape.dim)
    ]
    return Tensor("", valid_shape(shape), any_dtype_named(kind.elem_type))


def _contents(
    graph: onnx.GraphProto, reader: _Reader
) -> tuple[dict[str, onnx.TensorProto], list[OnnxNode]]:
    """Its constants, whether initializers or nodes, and its other nodes."""
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        is_constant = node.op_type == "Constant" and node.domain in _STANDARD and not node.input
        if is_constant and [a.name for a in node.attribute] == ["value"]:
            tensors.update(dict.fromkeys(node.output, node.attribute[0].t))
        else:
            nodes.append(_node(node, reader))
    return tensors, nodes


def _branch(graph: onnx.GraphProto, reader: _Reader) -> Branch:
    tensors, nodes = _contents(graph, reader)
    constants = {name: reader.inline(tensor) for name, tensor in tensors.items()}
    inputs = [x.name for x in graph.input if x.name not in tensors]
    return Branch(constants, nodes, [output.name for output in graph.output], inputs)


def _captured(graph: onnx.GraphProto) -> list[str]:
    """What a graph in an attribute reads from outside."""
    own = {"", *(x.name for x in (*graph.input, *graph.initializer))}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in node.input]
    inner = (a.g for node in graph.node for a in node.attribute if a.type == a.GRAPH)
    read += [*(name for each in inner for name in _captured(each)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def _node(node: onnx.NodeProto, reader: _Reader) -> OnnxNode:
    attributes: dict[str, Any] = {}
    inputs = list(node.input)
    for attribute in node.attribute:
        value = attribute_value(attribute)
        try:
            if attribute.type == attribute.TENSOR:
                value = reader.inline(value)
            elif attribute.type == attribute.GRAPH:
                inputs += _captured(attribute.g)
                value = _branch(attribute.g, reader)
        except ModelError as error:
            value = error  # Listed with the other problems, if the node's converter asks.
        attributes[attribute.name] = value
    op = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
    name = node.name or next(iter(node.output), op)
    return OnnxNode(_label(op), _label(name), tuple(inputs), tuple(node.output), attributes, node)


def _label(text: object) -> str:
    return "".join(c if c.isprintable() else "?" for c in str(text)[-120:]) or "?"


class _Reader:
    def __init__(self, file: WeightFile) -> None:
        self.file = file
        self.external: dict[Path, WeightFile] = {}

    def constant(self, tensor: onnx.TensorProto, dtype: str, span: Span | None) -> Data:
        shape = tuple(tensor.dims)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if tensor.data_location == tensor.EXTERNAL:
            file, span = self.beside(tensor, size)
        elif span is not None:
            file = self.file
        else:
            return self.inline(tensor)
        if span[1] - span[0] != size or min(shape, default=0) < 0:
            raise misfit(tensor)
        read = functools.partial(file.read, span[0], shape, dtype)
        return read() if math.prod(shape) <= SMALL else View.of(weight(shape, dtype, read))

    def message(self, tensor: onnx.TensorProto, span: Span | None) -> onnx.TensorProto:
        """With its bytes back in it."""
        whole = copy.copy(tensor)
        if span is not None:
            whole.raw_data = self.file.part(span).tobytes()
        return whole

    def widened(self, tensor: onnx.TensorProto, span: Span | None) -> Data:
        """The values of a small type, in the type that holds them."""
        shape, dtype = tuple(tensor.dims), SMALL_DTYPES[tensor.data_type]
        count, (bits, held_in), whole = math.prod(shape), SMALL_TYPES[dtype], copy.copy(tensor)
        whole.dims[:], whole.data_type = [-(-count * bits // 8)], tensor.UINT8

        def unpack(packed: Array) -> Array:
            return np.reshape(values_of(dtype)[unpacked(packed, bits)[:count]], shape)

        packed = as_view(self.constant(whole, "uint8", span))
        return folded(View.of(derived(shape, held_in, [packed.base], unpack)))

    def inline(self, tensor: onnx.TensorProto) -> Array:
        dtype = dtype_named(tensor.data_type)
        if tensor.data_location == tensor.EXTERNAL:
            size = math.prod(tensor.dims) * np.dtype(dtype).itemsize
            file, span = self.beside(tensor, size)
            if span[1] - span[0] != size or min(tensor.dims, default=0) < 0:
                raise misfit(tensor)
            return file.read(span[0], tuple(tensor.dims), dtype)
        return elements(tensor, dtype)

    def beside(self, tensor: onnx.TensorProto, size: int) -> tuple[WeightFile, Span]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(entries.get("location", ""))
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(f"its external data {str(location)!r} is outside the model's folder")
        if self.file.path is None:
            raise ModelError(
                f"its weights are in {str(location)!r}, which only the model's path can locate: "
                "pass that path, or a ModelProto with its external data loaded"
            )
        path = self.file.path.parent / location
        if path not in self.external:
            if not path.is_file():
                raise ModelError(
                    f"its external data {str(path)!r} is missing: keep that file beside the model"
                )
            # A download cache keeps a model and its data as links into one other folder.
            homes = self.file.path.parent.resolve(), self.file.path.resolve().parent
            if not any(map(path.resolve().is_relative_to, homes)):
                raise ModelError(
                    f"its external data {str(location)!r} is a link to outside the model's "
                    "folder: put the file itself there, or link to the model in the same way"
                )
            self.external[path] = WeightFile(path, hold=len(self.external) < _MOST_HELD_OPEN)
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdecimal() and length.isdecimal()):
            raise ModelError(f"the place of {tensor.name!r} in its external data is damaged")
        if int(offset) + int(length) > self.external[path].size:
            raise ModelError(f"its external data {str(path)!r} is cut short: copy it again")
        return self.external[path], (int(offset), int(offset) + int(length))

"""ONNX Runtime, for the nodes that no kernel can be made of."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from registry.errors import ArgumentError, ModelError
from registry.target import host
from registry.workload import Tensor, te
from registry.workload.scalar.dtypes import SMALL_TYPES, is_float
from registry.workload.scalar.index import Extent
from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.node import SMALL_DTYPES, OnnxNode, dtype_named
from tuner.frontends.onnx.weights import Span, WeightFile
from tuner.graph.data import Data, dtype_of
from tuner.graph.external import ExternalStep
from tuner.graph.graph import External, Node, Region, Source
from tuner.graph.sizes import dims_in, fixed
from tuner.runtime import pool
from tuner.runtime.memory import Array
from tuner.serving.external import Runner

_OURS = "size "  # Starts the names that our sizes have during inference.
_PROBES = (32, 48)


class OnnxRuntime:
    """Our model may have a `lowered` precision.

    ONNX Runtime gets bytes and never a path: it would map the files, and so follow their changes.
    """

    name, enforces_dims = "ONNX Runtime", False

    def __init__(self, network: Network, file: WeightFile, lowered: bool) -> None:
        if importlib.util.find_spec("onnxruntime") is None:
            raise ModelError("fallback=True needs ONNX Runtime: pip install onnxruntime")
        self._network, self._file, self.may_take_all = network, file, not lowered
        graph = network.header.graph
        self._types = {x.name: x.type for x in (*graph.value_info, *graph.output)}
        self._dims: dict[tuple[str, int], Extent] = {}
        self._whole: Runner | None = None

    def in_place_of(self, source: Source, reason: str) -> Region:
        node, step = source.original, External(source.label, reason)
        return Region({}, (Node(step, source.inputs, node.outputs, node.name, (source,)),), ())

    def results(self, source: Source, given: Mapping[str, Data | None]) -> dict[str, Tensor | None]:
        """ONNX infers them from our shapes. Each size that it cannot tell is a new dimension."""
        node = source.original
        operands = {name: given.get(name) for name in node.inputs if name}
        sizes: dict[str, Extent] = {}
        inputs, constants = [], {}
        for name, x in operands.items():
            if isinstance(x, np.ndarray) and x.dtype != object:
                constants[name] = x
            elif x is not None:
                shape = [n if isinstance(n, int) else f"{_OURS}{n}" for n in x.shape]
                sizes |= {a: n for a, n in zip(shape, x.shape, strict=True) if isinstance(a, str)}
                inputs.append(helper.make_tensor_value_info(name, _code(dtype_of(x)), shape))
            elif name not in self._network.unread:
                inputs.append(helper.make_value_info(name, self._type(name)))
        names = [name for name in node.outputs if name]
        model = self._model([node], inputs, constants, names)
        with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
            model = shape_inference.infer_shapes(model, data_prop=True)
        found = {x.name: x.type for x in (*model.graph.output, *model.graph.value_info)}
        found |= _carried(model.graph.node[0], operands, found)
        for name in names:
            inferred = found[name]
            if inferred.tensor_type.HasField("shape") or name not in self._types:
                self._types[name] = inferred
        if not all(self._types[name].tensor_type.HasField("shape") for name in names):
            with contextlib.suppress(ArgumentError, ModelError):
                self._probe(model, operands, names)
        return {name: self._tensor(node, name, sizes) for name in names}

    def _probe(
        self, model: onnx.ModelProto, operands: Mapping[str, Data | None], names: Sequence[str]
    ) -> None:
        """Without a rank, nothing after a node could be compiled. So it is tried at two sizes, and
        an axis that keeps its length is taken to be fixed. Each call checks that."""
        fed = {name: x for name, x in operands.items() if name not in self._network.unread}
        given = {name: x for name, x in fed.items() if x is not None}
        if len(given) < len(fed) or model.graph.node[0].op_type == "Loop":  # It might never end.
            return
        run, taken = _session(model.SerializeToString(), names), {x.name for x in model.graph.input}
        first, second = (
            run({name: _made_up(x, size) for name, x in given.items() if name in taken})
            for size in _PROBES
        )
        for name in names:
            a, b, kind = first[name], second[name], self._types[name].tensor_type
            if isinstance(a, np.ndarray) and a.ndim == b.ndim and not kind.HasField("shape"):
                shape = [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
                self._types[name] = helper.make_tensor_type_proto(_code(a.dtype), shape)

    def runner(
        self, steps: Sequence[ExternalStep], constants: Mapping[str, Array], results: Sequence[str]
    ) -> Runner:
        nodes = [step.original for step in steps]
        written = {name for node in nodes for name in node.outputs}
        reads = {name: x for step in steps for name, x in step.reads.items()}
        fed = {
            name: x for name, x in reads.items() if name not in written and name not in constants
        }

        def session(values: Mapping[str, Any]) -> Runner:
            inputs = [self._declared(name, x, values.get(name)) for name, x in fed.items()]
            return _session(
                self._model(nodes, inputs, constants, results).SerializeToString(), results
            )

        # The type of some values shows only when they come.
        made = [] if any(x is None for x in fed.values()) else [session({})]

        def run(values: Mapping[str, Any]) -> Mapping[str, Any]:
            made[:] = made or [session(values)]
            return made[0](values)

        return run

    def whole(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._whole is None:
            model = onnx.load_from_string(self._file.part((0, self._file.size)).tobytes())
            # The main graph's weights stay apart, since a message cannot hold over 2 GiB.
            self._fill(x for node in model.graph.node for x in _tensors_in(node))
            located = filter(uses_external_data, model.graph.initializer)
            files = {ExternalDataInfo(x).location: self._place(x)[0] for x in located}
            data = {name: file.part((0, file.size)) for name, file in files.items()}
            self._whole = _session(model.SerializeToString(), self._network.outputs, data)
        return self._whole(inputs)

    def _place(self, tensor: onnx.TensorProto) -> tuple[WeightFile, Span]:
        bits = (
            SMALL_TYPES[SMALL_DTYPES[tensor.data_type]].bits
            if tensor.data_type in SMALL_DTYPES
            else 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        )
        place: tuple[WeightFile, Span] = self._network.beside(
            tensor, -(-math.prod(tensor.dims) * bits // 8)
        )
        return place

    def _fill(self, tensors: Iterable[onnx.TensorProto]) -> None:
        """Put their external data into them."""
        for tensor in filter(uses_external_data, tensors):
            file, span = self._place(tensor)
            tensor.raw_data, tensor.data_location = file.part(span).tobytes(), tensor.DEFAULT
            del tensor.external_data[:]

    def _type(self, name: str) -> onnx.TypeProto:
        return self._types.get(name) or onnx.TypeProto()

    def _declared(self, name: str, x: Tensor | Array | None, value: Any) -> onnx.ValueInfoProto:
        if x is None and not isinstance(value, np.ndarray):
            return helper.make_value_info(name, self._type(name))
        if x is None:
            return helper.make_tensor_value_info(name, _code(value.dtype), None)
        shape = [n if isinstance(n, int) else None for n in x.shape]
        return helper.make_tensor_value_info(
            name, _code("int64" if x.dtype == object else x.dtype), shape
        )

    def _tensor(self, node: OnnxNode, name: str, sizes: Mapping[str, Extent]) -> Tensor | None:
        kind = self._types[name].tensor_type
        if not kind.HasField("shape"):
            return None
        shape = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else sizes.get(size.dim_param) or self._dim(node, name, axis)
            for axis, size in enumerate(kind.shape.dim)
        ]
        try:
            return te.placeholder(shape, dtype_named(kind.elem_type))
        except ModelError:
            return None

    def _dim(self, node: OnnxNode, name: str, axis: int) -> Extent:
        """It is named after the operator, and is the same each time that the graph is built."""
        if (name, axis) not in self._dims:
            stem = "".join(filter(str.isalnum, node.op.encode("ascii", "ignore").decode().lower()))
            taken = {*self._network.dims.values(), *map(str, self._dims.values())}
            numbered = (f"{stem.lstrip('0123456789')}_{n}" for n in itertools.count(1))
            self._dims[name, axis] = te.dim(next(x for x in numbered if x not in taken))
        return self._dims[name, axis]

    def _model(
        self,
        nodes: Sequence[OnnxNode],
        inputs: Sequence[onnx.ValueInfoProto],
        constants: Mapping[str, Array],
        results: Sequence[str],
    ) -> onnx.ModelProto:
        header, unread = self._network.header, self._network.unread
        weights = [numpy_helper.from_array(np.asarray(x), n) for n, x in constants.items()]
        for name in dict.fromkeys(name for node in nodes for name in node.inputs if name in unread):
            weights.append(unread[name]())
            weights[-1].name = name
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph(
            [node.message for node in nodes], "steps", inputs, outputs, weights
        )
        self._fill([*graph.initializer, *(x for node in graph.node for x in _tensors_in(node))])
        version = max(header.ir_version, 4)  # Before that, every weight had to be an input too.
        return helper.make_model(graph, opset_imports=header.opset_import, ir_version=version)


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, *attribute.g.initializer)
        for inner in attribute.g.node:
            yield from _tensors_in(inner)


def _session(
    model: bytes, results: Sequence[str], whole: Mapping[str, Array] | None = None
) -> Runner:
    """If it is the `whole` model, that has the bytes of each of its external files."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reads this as it is imported.
    runtime = importlib.import_module("onnxruntime")
    settings, names = runtime.SessionOptions(), list(results)
    settings.intra_op_num_threads, settings.log_severity_level = host.threads(), 4
    # Left to spin, its threads would keep the cores from the kernels that come next.
    settings.add_session_config_entry("session.force_spinning_stop", str(int(whole is None)))
    if whole:
        sizes = [data.size for data in whole.values()]
        settings.add_external_initializers_from_files_in_memory([*whole], [*whole.values()], sizes)
    try:
        session = runtime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no other base class.
        raise ModelError(f"ONNX Runtime cannot take over what is not compiled: {error}") from None

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        pool.rest()
        try:
            found = session.run(names, dict(values))
        except Exception as error:
            raise ArgumentError(f"ONNX Runtime refuses these inputs: {error}") from None
        return dict(zip(results, found, strict=True))

    return run


def _carried(
    node: onnx.NodeProto, operands: Mapping[str, Data | None], found: Mapping[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    """ONNX gives a loop's state no shape, since it may change. It is taken to keep its rank, and
    the sizes that the body gives it too."""
    if node.op_type != "Loop":
        return {}
    given, types = operands, {}
    for first, last, each in zip(
        node.input[2:], node.output, node.attribute[0].g.output[1:], strict=False
    ):
        if (x := given[first]) is not None and last in found:
            after = [size.dim_value for size in each.type.tensor_type.shape.dim] or [0] * x.ndim
            if len(after) == x.ndim:
                shape = [m if n == m and m else None for n, m in zip(x.shape, after, strict=True)]
                types[last] = helper.make_tensor_type_proto(_code(dtype_of(x)), shape)
    return types


def _made_up(x: Data, size: int) -> Array:
    """With that size for every dimension."""

    def at_size(extents: Iterable[Extent]) -> tuple[int, ...]:
        return fixed(own := list(extents), dict.fromkeys(dims_in(own), size))

    if isinstance(x, np.ndarray):
        return np.array(at_size(x.flat), np.int64).reshape(x.shape)
    values = np.random.default_rng(size).random(at_size(x.shape))
    return np.array(values if is_float(x.dtype) else np.ones_like(values), x.dtype)


def _code(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

"""The bodies by which ONNX defines some operators in terms of others."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import defs, helper, shape_inference

# The builder of a body says with any of these that it has none for a node.
_NO_BODY = (RuntimeError, ValueError, defs.SchemaError, shape_inference.InferenceError)


class Functions:
    """For the nodes of one model, whose large weights need no bytes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._opsets = {_domain(x.domain): x.version for x in model.opset_import}

    def body_of(self, node: onnx.NodeProto) -> onnx.ModelProto | None:
        """A model from the node's inputs to its outputs, whose other names start with its own."""
        domain = _domain(node.domain)
        try:
            schema = defs.get_schema(node.op_type, self._opsets.get(domain, 0), domain)
            function = self._function(node, schema) if _fits(node, schema) else None
        except (*_NO_BODY, TypeError):  # A name that is not text comes as bytes.
            return None
        if function is None or not function.node:
            return None
        inner = helper.make_graph(function.node, node.op_type, [], [])
        prefix = next(filter(None, node.output))
        names = {name: f"{prefix}/{node.op_type}/{name}" for name in _defined_in(inner)}
        names |= dict(zip(function.input, [*node.input, *[""] * len(function.input)], strict=False))
        names |= {
            own: name for own, name in zip(function.output, node.output, strict=False) if name
        }
        defaults = {name: x.default_value for name, x in schema.attributes.items()}
        _instantiate(inner, names, defaults | {x.name: x for x in node.attribute})
        for name in dict.fromkeys(filter(None, node.input)):
            inner.input.append(helper.make_value_info(name, self._type(name)))
        inner.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        return helper.make_model(inner, opset_imports=function.opset_import)

    def _function(self, node: onnx.NodeProto, schema: Any) -> Any:
        """The newest that the model's opset has. A body names its own opset, so any would do."""
        dependent = schema.has_context_dependent_function
        versions = (
            schema.context_dependent_function_opset_versions
            if dependent
            else schema.function_opset_versions
        )
        if not versions:
            return None
        known = [n for n in versions if n <= self._opsets[schema.domain]]
        version = max(known, default=min(versions))
        if not dependent:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        types = [self._type(name).SerializeToString() for name in node.input]
        return onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        )

    def _type(self, name: str) -> onnx.TypeProto:
        return self._types.get(name) or onnx.TypeProto()

    @functools.cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        model, types = self._model, dict[str, onnx.TypeProto]()
        with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
            model = shape_inference.infer_shapes(model)
        for graph in _graphs_in(model.graph):
            types |= {x.name: x.type for x in (*graph.output, *graph.value_info, *graph.input)}
            for x in graph.initializer:
                types[x.name] = helper.make_tensor_type_proto(x.data_type, x.dims)
        return types


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _fits(node: onnx.NodeProto, schema: defs.OpSchema) -> bool:
    """A body would ignore whatever its schema lacks."""
    return (
        schema.min_input <= len(node.input) <= schema.max_input
        and len(node.output) <= schema.max_output
        and {x.name for x in node.attribute} <= schema.attributes.keys()
    )


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs_in(attribute.g)


def _defined_in(outer: onnx.GraphProto) -> Iterator[str]:
    for graph in _graphs_in(outer):
        yield from (x.name for x in (*graph.input, *graph.initializer))
        yield from (name for node in graph.node for name in node.output if name)


def _instantiate(
    outer: onnx.GraphProto, names: Mapping[str, str], given: Mapping[str, onnx.AttributeProto]
) -> None:
    """Rename its values, and put the caller's attributes where it refers to them."""
    for graph in list(_graphs_in(outer)):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            for position, attribute in reversed(list(enumerate(node.attribute))):
                if not attribute.ref_attr_name:
                    continue
                value = copy.copy(given[attribute.ref_attr_name])
                value.name = attribute.name
                attribute.CopyFrom(value)
                if not value.type:
                    del node.attribute[position]

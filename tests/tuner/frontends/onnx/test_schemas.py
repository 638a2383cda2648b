"""Holds every converter against its operator's schemas, in ONNX and in ONNX Runtime.

A new release of either that adds an input, an attribute or an opset fails here.
"""

import contextlib
import copy
import functools
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import tuner
from registry.errors import ModelError
from tests.tuner.frontends.onnx import test_contrib, test_node_cases
from tuner.frontends.onnx.file import NEWEST_OPSETS, OLDEST_OPSET
from tuner.frontends.onnx.node import Call
from tuner.frontends.onnx.operators import supported
from tuner.graph.operators.base import IN_ONNX

# What no converter reads, so that a node which has it is refused.
REFUSED = {
    "Constant": "sparse_value value_string value_strings",
    "com.microsoft.Attention": "past past_sequence_length",
    "com.microsoft.GroupQueryAttention": "head_sink query_seqlens",
    "com.microsoft.MatMulNBits": "g_idx",
    "com.microsoft.MultiHeadAttention": "past_sequence_length cache_indirection",
}
# What is read, though no sample here has it. Other tests give these.
ELSEWHERE = {
    "Constant": "value",
    "Conv": "B",
    "ConvTranspose": "B",
    "Dropout": "training_mode",
    "QLinearConv": "B",
    "TopK": "k",
    "com.microsoft.GroupQueryAttention": "q_norm_weight k_norm_weight",
}
# For operators that have no node case of their own. `s` is a sequence, and `x` a tensor.
SAMPLES = {
    "Bernoulli": "Bernoulli (x)",
    "ConcatFromSequence": "ConcatFromSequence <axis = 0> (s)",
    "Constant": "Constant <value_floats = [1.0]> ()",
    "Optional": "Optional (x)",
    **{f"Random{kind}": f"Random{kind} <shape = [2]> ()" for kind in ("Normal", "Uniform")},
    **{f"Random{kind}Like": f"Random{kind}Like (x)" for kind in ("Normal", "Uniform")},
    "SequenceAt": "SequenceAt (s, place)",
    "SequenceConstruct": "SequenceConstruct (x, x)",
    "SequenceEmpty": "SequenceEmpty ()",
    "SequenceErase": "SequenceErase (s, place)",
    "SequenceLength": "SequenceLength (s)",
}
RESHUFFLED = ("Clip", "DFT", "Pad", "Resize", "Scan")  # Their inputs changed.
ANY_INPUTS = (
    "Loop",
    "Scan",
    "SequenceConstruct",
    "Concat",
    "Einsum",
    "Max",
    "Mean",
    "Min",
    "Sum",
    "com.microsoft.QLinearConcat",
)


class Schema(NamedTuple):
    """`inputs` and `outputs` have the name and the type's letter of each."""

    version: int
    inputs: list
    outputs: list
    defaults: dict


@functools.cache
def schemas():
    """Those of each operator that hold in some opset that we read."""
    found = {op: [] for op in supported()}

    def add(schema, letter, default):
        op = f"{schema.domain}.{schema.name}".lstrip(".")
        sides = (
            [(x.name, getattr(x, letter)) for x in xs] for xs in (schema.inputs, schema.outputs)
        )
        defaults = {name: default(x) for name, x in schema.attributes.items()}
        found.get(op, []).append(Schema(schema.since_version, *sides, defaults))

    for schema in onnx.defs.get_all_schemas_with_history():
        add(schema, "type_str", lambda x: x.default_value)
    for schema in get_all_operator_schema():
        if schema.domain or not found.get(schema.name):
            add(schema, "typeStr", lambda x: onnx.AttributeProto.FromString(x._default_value))
    for op, versions in found.items():
        versions.sort(key=lambda x: x.version)
        found[op] = versions[max(sum(x.version <= OLDEST_OPSET for x in versions) - 1, 0) :]
    return found


def samples(op):
    """Files of one such node, which load."""
    for case in test_contrib.CASES:
        if op in (case[0].lstrip("."), f"com.microsoft.{case[0]}") and ("." in op) != (
            "." in case[0]
        ):
            yield onnx.load_from_string(test_contrib.one_node(*case)[0])
    for case in test_node_cases.cases().get(op, []):
        with contextlib.suppress(ModelError):
            yield test_node_cases.loaded(case)[0]
    if op in SAMPLES:
        text = f"g (seq(float[2]) s, float[2] x, int64 place) => (y) {{ y = {SAMPLES[op]} }}"
        yield onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')


def workloads(file):
    return [layer.workload for layer in tuner.load_onnx(file).layers]


def test_the_newest_opsets_are_those_that_are_out():
    assert NEWEST_OPSETS[""] == NEWEST_OPSETS["ai.onnx"] == onnx.defs.onnx_opset_version()
    theirs = {x.since_version for x in get_all_operator_schema() if x.domain == "com.microsoft"}
    assert NEWEST_OPSETS["com.microsoft"] == max(theirs)


@pytest.mark.parametrize("op", supported())
@pytest.mark.sampled
def test_each_input_and_attribute_is_read_or_refused_on_purpose(op, monkeypatch):
    read, unread = set(), Call.unread.fget
    monkeypatch.setattr(Call, "unread", property(lambda x: read.update(x.read) or unread(x)))
    names = {name: name for schema in schemas()[op] for name in schema.defaults}
    names |= {n: name for schema in schemas()[op] for n, (name, _) in enumerate(schema.inputs)}
    left = {*names.values()} - {*ELSEWHERE.get(op, "").split()}
    refused = {*REFUSED.get(op, "").split()}
    for file in samples(op):
        tuner.load_onnx(file)
        left -= {names.get(part) for part in read}
        if left == refused:
            break
    assert left == refused


@pytest.mark.parametrize("op", supported())
@pytest.mark.sampled
def test_writing_out_the_defaults_changes_nothing(op):
    file = next(samples(op))
    own = [x for x in schemas()[op] if x.version <= file.opset_import[0].version][-1:]
    for schema in {repr(x.defaults): x for x in schemas()[op]}.values():
        if op in RESHUFFLED and schema not in own:
            continue  # The sample has inputs that mean something else there.
        file.opset_import[0].version = max(schema.version, OLDEST_OPSET)
        spelt, given = copy.deepcopy(file), {x.name for x in file.graph.node[0].attribute}
        spelt.graph.node[0].attribute.extend(
            helper.make_attribute(name, helper.get_attribute_value(x))
            for name, x in schema.defaults.items()
            if x.type and name not in given
        )
        assert workloads(spelt) == workloads(file), schema.version


@pytest.mark.parametrize("op", supported())
def test_what_no_schema_has_is_refused_by_name(op):
    file = next(x for x in samples(op) if op != "Constant" or "floats" in str(x.graph.node))
    node, count = file.graph.node[0], max(len(schema.inputs) for schema in schemas()[op])
    node.attribute.append(helper.make_attribute("novelty", 1))
    with pytest.raises(ModelError, match="attribute 'novelty' is not supported"):
        tuner.load_onnx(file)
    if op not in ANY_INPUTS:
        del node.attribute[-1]
        node.input.extend([*[""] * (count - len(node.input)), "surplus"])
        file.graph.initializer.append(numpy_helper.from_array(np.ones(1, "int64"), "surplus"))
        with pytest.raises(ModelError, match=rf"input {count} \('surplus'\) is not supported"):
            tuner.load_onnx(file)


def test_each_result_takes_its_type_from_where_the_schema_says():
    for op, kind in IN_ONNX.items():
        if "Sequence" in op or "Optional" in op:  # Their letters stand for containers.
            continue
        schema = schemas()[op][-1]
        if (position := kind.typed_by[0]) is not None and op not in ("And", "Or", "Xor"):
            assert schema.inputs[position][1] == schema.outputs[0][1], op

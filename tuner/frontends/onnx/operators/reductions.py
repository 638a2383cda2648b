"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

from collections.abc import Callable

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, dtype_named
from tuner.graph.operators import (
    elementwise,
    norms,
    reductions,
)
from tuner.graph.operators.base import Operator


def _reduction(kind: type[reductions.Reduce]) -> Callable[[Call], str]:
    def convert(call: Call) -> str:
        flags = call.attribute("keepdims", 1), call.attribute("noop_with_empty_axes", 0)
        return call.emit(kind(*map(bool, flags)), call.input(0), call.numbers(1, "axes"))

    return convert


def _position(call: Call) -> str:
    flags = call.attribute("keepdims", 1), call.attribute("select_last_index", 0)
    is_largest, axis = call.node.op == "ArgMax", call.attribute("axis", 0)
    return call.apply(reductions.Position(is_largest, axis, *map(bool, flags)))


def softmax(call: Call, opset: int, kind: type[norms.Softmax] = norms.Softmax) -> Operator:
    return kind(call.attribute("axis", -1 if opset >= 13 else 1), flattens=opset < 13)


def _statistics(call: Call) -> str:
    return dtype_named(call.attribute("stash_type", 1))


def _layer_norm(call: Call) -> list[str]:
    centre, epsilon = call.node.op == "LayerNormalization", call.attribute("epsilon", 1e-5)
    norm = norms.LayerNorm(call.attribute("axis", -1), epsilon, centre, _statistics(call))
    result, mean, scale = call.emit_several(3, norm, *map(call.optional, range(2 + centre)))
    return [result, mean, scale] if centre else [result, scale]


def _group_norm(call: Call) -> str:
    groups = call.attribute("num_groups") if call.node.op == "GroupNormalization" else None
    return call.apply(norms.GroupNorm(groups, call.attribute("epsilon", 1e-5), _statistics(call)))


def _batch_norm(call: Call) -> str:
    call.only("training_mode", 0)
    call.only("spatial", 1)
    call.ignore("momentum")
    if any(call.node.outputs[1:]):  # Before opset 14, that is how a node asks for it.
        raise ModelError("training mode is not supported: export the model for inference")
    return call.apply(norms.BatchNorm(call.attribute("epsilon", 1e-5)))


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _position,
    "ArgMin": _position,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "Hardmax": lambda call: call.apply(softmax(call, call.opset, norms.Hardmax)),
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": lambda call: call.apply(softmax(call, call.opset, norms.LogSoftmax)),
    "LpNormalization": lambda call: call.apply(
        norms.Normalize(call.only("p", 2, 1), call.attribute("axis", -1))
    ),
    "RMSNormalization": _layer_norm,
    "ReduceL1": _reduction(reductions.L1Norm),
    "ReduceL2": _reduction(reductions.L2Norm),
    "ReduceLogSum": lambda call: call.emit(elementwise.Log(), _reduction(reductions.Sum)(call)),
    "ReduceLogSumExp": _reduction(reductions.LogSumExp),
    "ReduceMax": _reduction(reductions.Largest),
    "ReduceMean": _reduction(reductions.Mean),
    "ReduceMin": _reduction(reductions.Smallest),
    "ReduceProd": _reduction(reductions.Product),
    "ReduceSum": _reduction(reductions.Sum),
    "ReduceSumSquare": _reduction(reductions.SumOfSquares),
    "SimplifiedLayerNormalization": _layer_norm,
    "Softmax": lambda call: call.apply(softmax(call, call.opset)),
}

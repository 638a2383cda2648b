"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

from collections.abc import Sequence

from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import Call, Converter, dtype_named
from tuner.graph.errors import ModelError
from tuner.graph.ops import norms, reductions
from tuner.graph.ops.pointwise import cast
from tuner.graph.sizes import axis_in
from tuner.graph.view import View


def reduced_axes(call: Call) -> list[int]:
    rank, given = len(call.shape(0)), call.sizes(1, "axes")
    everything = [] if call.attribute("noop_with_empty_axes", 0) else range(rank)
    return sorted({axis_in(axis, rank) for axis in given or everything})


def _reduction(reduce: reductions.Reduction) -> Converter:
    def convert(call: Call) -> View:
        axes = reduced_axes(call)
        return _kept(call, reduce(call.view(0), axes), axes)

    return convert


def _kept(call: Call, result: View, axes: Sequence[int]) -> View:
    if call.attribute("keepdims", 1):
        return result
    return result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _global(reduce: reductions.Reduction) -> Converter:
    return lambda call: reduce(call.view(0), range(2, call.data(0).ndim))


def _position_of(extreme: reductions.Reduction) -> Converter:
    def convert(call: Call) -> View:
        x, last = call.view(0), call.attribute("select_last_index", 0)
        axis = axis_in(call.attribute("axis", 0), x.ndim)
        return _kept(call, reductions.position_of(extreme, x, axis, last), [axis])

    return convert


def _cumulative_sum(call: Call) -> View:
    x = call.view(0)
    axis = axis_in(call.needed(1)[0], x.ndim)
    return reductions.cumulative_sum(
        x, axis, call.attribute("reverse", 0), call.attribute("exclusive", 0)
    )


def _softmax(call: Call) -> View:
    given = call.view(0)
    axis = axis_in(call.attribute("axis", -1 if call.opset >= 13 else 1), given.ndim)
    x = given
    if call.opset < 13:  # It then ran over every axis from this one on.
        x = given.reshape([*given.shape[:axis], product(given.shape[axis:])])
    function = norms.softmax if call.node.op == "Softmax" else norms.log_softmax
    return function(x, axis).reshape(given.shape)


def _lp_normalization(call: Call) -> View:
    x, norm = call.view(0), reductions.l2_norm if call.only("p", 2, 1) == 2 else reductions.l1_norm
    return norms.normalized(x, norm(x, [axis_in(call.attribute("axis", -1), x.ndim)]))


def _stashed(call: Call) -> tuple[View, str]:
    """The first input in at least the type that is named for its statistics, and that type."""
    x, stash = call.view(0), dtype_named(call.attribute("stash_type", 1))
    return cast(x, stash) if stash == "float64" else x, stash


def _layer_norm(call: Call) -> list[View]:
    (x, stash), centre = _stashed(call), call.node.op == "LayerNormalization"
    axis, epsilon = axis_in(call.attribute("axis", -1), x.ndim), call.attribute("epsilon", 1e-5)
    shift = call.optional(2) if centre else None
    result, mean, scale = norms.layer_norm(x, axis, call.data(1), shift, epsilon, centre)
    return [result, *(cast(each, stash) for each in ([mean, scale] if centre else [scale]))]


def _group_norm(call: Call) -> View:
    x = _stashed(call)[0]
    if call.node.op == "InstanceNormalization":
        x = call.assume.sized(x, 1, call.data(1).shape[0])
    groups = call.attribute("num_groups") if call.node.op == "GroupNormalization" else x.shape[1]
    return norms.group_norm(x, groups, call.data(1), call.data(2), call.attribute("epsilon", 1e-5))


def _batch_norm(call: Call) -> View:
    call.only("training_mode", 0)
    call.ignore("momentum")
    if any(call.node.outputs[1:]):  # Before opset 14, that is how a node asks for it.
        raise ModelError("training mode is not supported: export the model for inference")
    statistics = [call.data(n) for n in range(1, 5)]
    return norms.batch_norm(call.view(0), statistics, call.attribute("epsilon", 1e-5))


OPERATORS: dict[str, Converter] = {
    "ArgMax": _position_of(reductions.largest),
    "ArgMin": _position_of(reductions.smallest),
    "BatchNormalization": _batch_norm,
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": _global(reductions.mean),
    "GlobalMaxPool": _global(reductions.largest),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_normalization,
    "RMSNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,
    "ReduceL1": _reduction(reductions.l1_norm),
    "ReduceL2": _reduction(reductions.in_floats(reductions.l2_norm)),
    "ReduceLogSumExp": _reduction(reductions.in_floats(reductions.log_sum_exp)),
    "ReduceMax": _reduction(reductions.largest),
    "ReduceMean": _reduction(reductions.mean),
    "ReduceMin": _reduction(reductions.smallest),
    "ReduceSum": _reduction(reductions.total),
    "ReduceSumSquare": _reduction(lambda x, axes: reductions.total(reductions.squares(x), axes)),
    "Softmax": _softmax,
}

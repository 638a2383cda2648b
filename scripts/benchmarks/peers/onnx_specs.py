"""The operators of specs as ONNX graphs, for ONNX Runtime with all its optimisations."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from registry.workload.spec import Call, Input
from scripts.benchmarks.peers.fusion import fused
from tuner.cli.numpy_peer import paddings, per_axis

_SAME = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "matmul": "MatMul",
    "relu": "Relu",
    "gelu": "Gelu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "exp": "Exp",
    "sqrt": "Sqrt",
}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}


def variants(tree: Any, arrays: Sequence[np.ndarray], threads: int) -> list[Callable[[], Any]]:
    """A session for each graph that it accepts. Constants are initializers, which it packs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    found = []
    for each in dict.fromkeys([tree, fused(tree, [array.shape for array in arrays])]):
        # It has no kernel for some types, and its errors share no base class.
        with contextlib.suppress(Exception):
            graph = _Graph(arrays)
            model = graph.model(each).SerializeToString()
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            found.append(functools.partial(session.run, graph.outputs, graph.feeds))
    return found


class _Graph:
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []
        self.feeds: dict[str, np.ndarray] = {}
        self.outputs: list[str] = []

    def model(self, tree: Any) -> Any:
        several = isinstance(tree, Call) and tree.name == "tuple"
        self.outputs = [self._value(each) for each in (tree.args if several else [tree])]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self._nodes, "spec", inputs, outputs, self._initializers)
        versions = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=versions, ir_version=9)

    def _value(self, tree: Any) -> str:
        match tree:
            case None:
                return ""
            case str():
                return tree
            case np.ndarray():
                name = f"constant{len(self._initializers)}"
                self._initializers.append(numpy_helper.from_array(tree, name))
                return name
            case Input(position, constant=True):
                return self._value(self._arrays[position])
            case Input(position):
                self.feeds[f"x{position}"] = self._arrays[position]
                return f"x{position}"
            case Call():
                return self._call(tree)
        return self._value(np.array(tree, self._arrays[0].dtype))

    def _node(self, op: str, *operands: Any, **attributes: Any) -> str:
        inputs = [self._value(operand) for operand in operands]
        name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _rank(self, tree: Any) -> int | None:
        return self._arrays[tree.position].ndim if isinstance(tree, Input) else None

    def _call(self, call: Call) -> str:
        node = self._node
        match call.name, call.args:
            case "gelu", (Call("add", (x, Input() as bias)),) if self._rank(bias) == 1:
                return node("BiasGelu", x, bias, domain="com.microsoft")
            case name, operands if name in _SAME:
                return node(_SAME[name], *operands)
            case "dense", (x, w, *bias) if self._rank(x) == 2:
                return node("Gemm", x, w, *bias, transB=1)
            case "dense", (x, w, *bias):
                product = node("MatMul", x, node("Transpose", w))
                return node("Add", product, *bias) if bias else product
            case "einsum", (equation, *operands):
                return node("Einsum", *operands, equation=equation)
            case "conv2d_transpose", (x, w, stride, padding, extra, layout, *bias):
                more = {"output_padding": per_axis(extra, 2)}
                return self._window(
                    "ConvTranspose", 2, layout, stride, padding, x, w, *bias, **more
                )
            case "conv1d" | "conv2d" | "conv3d", (
                x,
                w,
                stride,
                padding,
                gap,
                groups,
                layout,
                *bias,
            ):
                rank = int(call.name[4])
                more = {"dilations": per_axis(gap, rank), "group": groups}
                return self._window("Conv", rank, layout, stride, padding, x, w, *bias, **more)
            case "max_pool2d" | "avg_pool2d", (x, kernel, stride, padding, layout):
                op = "MaxPool" if call.name == "max_pool2d" else "AveragePool"
                more = {"kernel_shape": per_axis(kernel, 2)}
                more |= {"count_include_pad": 1} if op == "AveragePool" else {}
                return self._window(op, 2, layout, stride or kernel, padding, x, **more)
            case "softmax", (x, axis):
                return node("Softmax", x, axis=axis)
            case "layer_norm", (x, weight, bias, eps):
                axis = -(self._rank(weight) or 1)
                return node("LayerNormalization", x, weight, bias, axis=axis, epsilon=float(eps))
            case "clip", (x, least, most):
                return node("Clip", x, least, most)
            case name, (x, axis, keep) if name in _REDUCTIONS:
                axes = [] if axis is None else [np.array(axis, np.int64).reshape(-1)]
                return node(_REDUCTIONS[name], x, *axes, keepdims=int(keep))
            case "transpose", (x, axes):
                order = axes and [axis % len(axes) for axis in axes]
                return node("Transpose", x, perm=order)
            case "reshape", (x, shape):
                return node("Reshape", x, np.array(shape, np.int64).reshape(-1))
            case "cast", (x, dtype):
                return node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
            case "take", (x, indices, axis):
                source = Call("reshape", (x, -1)) if axis is None else x
                return node("Gather", source, indices, axis=axis or 0)
        raise NotImplementedError(call.name)

    def _window(
        self, op: str, rank: int, layout: str, stride: Any, padding: Any, x: Any, *rest: Any, **more
    ) -> str:
        last = layout.endswith("C")
        if last:
            x = self._node("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)])
        pads = [pair[end] for end in (0, 1) for pair in paddings(padding, rank)]
        y = self._node(op, x, *rest, strides=per_axis(stride, rank), pads=pads, **more)
        return self._node("Transpose", y, perm=[0, *range(2, rank + 2), 1]) if last else y

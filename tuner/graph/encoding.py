"""A graph as JSON data, with its large weights apart."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from registry.workload import Tensor
from tuner.graph.data import size_array
from tuner.graph.graph import Graph, Node, Region
from tuner.graph.operators.base import OPERATORS
from tuner.graph.operators.windows import Sliding
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, as_weight, weight
from tuner.graph.view import Digit, View
from tuner.runtime.encoding import decoded, encoded
from tuner.runtime.memory import Array


def graph_to_data(graph: Graph, key_of: Callable[[Weight], str]) -> Any:
    """Of its constants, only those that it reads. `key_of` says where a weight's bytes are."""

    def leaf(x: object) -> dict[str, Any] | None:
        if isinstance(x, np.ndarray) and x.dtype == object:
            return {"class": "Sizes", "shape": x.shape, "sizes": x.ravel().tolist()}
        if isinstance(x, np.ndarray):
            data = base64.b64encode(x.tobytes()).decode()
            return {"class": "Array", "shape": x.shape, "dtype": x.dtype.name, "data": data}
        if isinstance(x, Tensor):
            stored = {"class": "Weight", "key": key_of(as_weight(x))} if x.constant else {}
            return {"class": "Tensor", "shape": x.shape, "dtype": x.dtype, **stored}
        return None

    read = {*graph.outputs.values(), *(name for node in graph.nodes for name in node.inputs)}
    constants = {name: x for name, x in graph.constants.items() if name in read}
    return encoded(replace(graph, constants=constants, fallback=None, memo={}), leaf)


def graph_from_data(data: Any, read: Callable[[str], Array]) -> Graph | None:
    """`read` gives a weight's bytes. None if this process lacks one of its operators."""

    def array(shape: tuple[int, ...], dtype: str, data: str) -> Array:
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)

    def stored(shape: tuple[int, ...], dtype: str, key: str) -> Weight:
        return weight(shape, dtype, lambda: read(key).view(dtype).reshape(fixed(shape)))

    classes: dict[str, Callable[..., Any]] = {
        **OPERATORS,
        **{each.__name__: each for each in (Graph, Node, Region, Sliding, View, Digit)},
        "Array": array,
        "Sizes": size_array,
        "Tensor": lambda shape, dtype: Tensor("", shape, dtype),
        "Weight": stored,
    }
    try:
        graph: Graph = decoded(data, classes)
    except (KeyError, TypeError):
        return None
    return graph

"""What a graph computes from its weights alone. PyTorch works that out, when it is needed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from tuner.frontends.torch.values import dtype_name, to_array
from tuner.graph.data import SMALL, Data
from tuner.graph.tensors import weight
from tuner.graph.view import View
from tuner.runtime.memory import Array


class Constants:
    def __init__(self, given: Mapping[fx.Node, Any]) -> None:
        self._given = dict(given)
        self._known = set(given)
        self._small: dict[fx.Node, Any] = {}

    def __contains__(self, node: object) -> bool:
        return node in self._known

    def add(self, given: Mapping[fx.Node, Any]) -> None:
        self._given |= given
        self._known.update(given)

    def admit(self, node: fx.Node) -> bool:
        """Take in a node that reads only constants, unless it is random or makes them larger."""
        sources, target = node.all_input_nodes, node.target
        is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
        is_pure = is_aten and torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ())
        if not (is_pure or target is operator.getitem) or not self._known.issuperset(sources):
            return False
        size = _bytes(node)
        if size is None or size > max(8 * SMALL, sum(_bytes(source) or 0 for source in sources)):
            return False
        self._known.add(node)
        return True

    def value(self, node: fx.Node) -> Any:
        done: dict[fx.Node, Any] = {**self._given, **self._small}
        needed, stack = {node}, [node]
        while stack:
            if (each := stack.pop()) not in done:
                stack += (source for source in each.all_input_nodes if source not in needed)
                needed.update(each.all_input_nodes)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for each in sorted(needed - done.keys()):
                args, keywords = fx.map_arg((each.args, each.kwargs), done.__getitem__)
                done[each] = each.target(*args, **keywords)  # type: ignore[operator]
                if (_bytes(each) or 0) <= 8 * SMALL:
                    self._small[each] = done[each]
        return done[node]

    def data(self, node: fx.Node) -> Data:
        """A large one is read each time that a kernel packs it."""
        like, read = node.meta["val"], functools.partial(self._array, node)
        if like.numel() <= SMALL:
            return read().copy()
        return View.of(weight(tuple(like.shape), dtype_name(like.dtype), read))

    def _array(self, node: fx.Node) -> Array:
        return np.asarray(to_array(self.value(node).cpu().contiguous()))


def _bytes(node: fx.Node) -> int | None:
    """Of its results, if they are tensors of fixed sizes."""
    total = 0
    for value in pytree.tree_leaves(node.meta.get("val")):
        if not isinstance(value, torch.Tensor) or not all(type(n) is int for n in value.shape):
            return None
        total += value.numel() * value.element_size()
    return total

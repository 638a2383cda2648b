"""PyTorch, for the nodes that no kernel can be made of."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from registry.workload import Tensor
from tuner.frontends.torch.translate import Boundary, Step, Translation, has_parts
from tuner.frontends.torch.values import to_array, to_tensor
from tuner.frontends.torch.views import shares_memory
from tuner.graph.data import Data
from tuner.graph.external import ExternalStep
from tuner.graph.graph import Region, Source
from tuner.runtime.memory import Array
from tuner.serving.external import Runner


class PyTorch:
    name, may_take_all, enforces_dims = "PyTorch", False, True

    def __init__(self, translation: Translation, whole: Callable[[Mapping[str, Any]], Any]) -> None:
        self._translation, self._whole = translation, whole

    def in_place_of(self, source: Source, reason: str) -> Region:
        return self._translation.in_pytorch(source.original, reason)

    def results(self, source: Source, _: Mapping[str, Data | None]) -> Mapping[str, Tensor | None]:
        step: Step = source.original
        return step.types

    def runner(
        self, steps: Sequence[ExternalStep], constants: Mapping[str, Array], results: Sequence[str]
    ) -> Runner:
        """The steps are one graph of their own, which runs as Python that PyTorch has written."""
        own: list[Step] = [step.original for step in steps]
        writes = {x.name: x for step in own for x in step.writes}
        reads = {x.name: x for step in own for x in step.reads.values() if x.name not in writes}
        held = {
            x: self._translation.constants.value(x)
            for step in own
            for node in (*step.views, step.node)
            for x in node.all_input_nodes
            if x not in step.reads and x not in step.views
        }
        graph = fx.Graph()
        named = {name: graph.placeholder(f"value{n}") for n, name in enumerate(reads)}
        kept = {node: graph.placeholder(f"constant{n}") for n, node in enumerate(held)}
        for step in own:
            sources = kept | {node: named[x.name] for node, x in step.reads.items()}
            for node in (*step.views, step.node):
                args, keywords = fx.map_arg((node.args, node.kwargs), sources.__getitem__)
                target = _ANY_LAYOUT.get(node.target, node.target)
                made = sources[node] = graph.call_function(target, args, keywords)
            for n, x in enumerate(step.writes):
                part = graph.call_function(operator.getitem, (made, n)) if has_parts(node) else made
                # What leaves as a view might become an output that shares the operand's memory.
                is_view = x.name in results and x.order is not None and shares_memory(x.like, node)
                named[x.name] = graph.call_function(torch.clone, (part,)) if is_view else part
        graph.output([named[name] for name in results])
        function = fx.GraphModule(torch.nn.Module(), graph).forward

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            given = (
                for_pytorch(values.get(name, constants.get(name)), x) for name, x in reads.items()
            )
            with torch.no_grad(), torch._C._DisableAutocast():  # The graph has its casts.
                found = function(*given, *held.values())
            return {
                name: for_kernels(x, writes[name]) for name, x in zip(results, found, strict=True)
            }

        return run

    def whole(self, inputs: Mapping[str, Any]) -> Any:
        return self._whole(inputs)


_ANY_LAYOUT: dict[Any, Any] = {torch.ops.aten.view.default: torch.ops.aten.reshape.default}


def for_pytorch(value: Any, boundary: Boundary) -> Any:
    if boundary.order is None:
        return value
    if not isinstance(boundary.like, torch.Tensor):
        return value.item()
    return to_tensor(
        np.asarray(value) if isinstance(value, np.generic) else value,
        boundary.order,
        boundary.like.device,
    )


def for_kernels(value: Any, boundary: Boundary) -> Any:
    if boundary.order is None:
        return value
    return to_array(value, boundary.order) if isinstance(value, torch.Tensor) else np.array(value)

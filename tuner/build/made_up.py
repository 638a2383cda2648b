"""Inputs for a model, where only their sizes are given."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from registry.errors import ArgumentError

if TYPE_CHECKING:
    from registry.target import Target
    from tuner.build.compiled import CompiledModel
    from tuner.graph.model import Model
    from tuner.runtime.memory import Array


def inputs(run: CompiledModel, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Integers are mostly indices or masks. Ones suit both, unless a table has a single row."""
    import numpy as np

    from tuner.graph.sizes import fixed

    rng = np.random.default_rng(0)

    def filled(whole: int) -> dict[str, Array]:
        return {
            name: np.array(
                rng.random(fixed(x.shape, sizes))
                if "float" in x.dtype
                else np.full(fixed(x.shape, sizes), whole),
                x.dtype,
            )
            for name, x in run.model.inputs.items()
        }

    try:
        run(feeds := filled(1))
    except ArgumentError:
        return filled(0)
    return feeds


def all_sizes(
    model: Model, sizes: Mapping[str, int], target: Target, feeds: Mapping[str, Array] | None = None
) -> Mapping[str, int]:
    """With those that come from data, which only a run can tell: on these `feeds`, or made up."""
    from tuner.build.compile import compile

    if all(name in sizes for task in model.tasks for name in task.workload.dims):
        return sizes
    run: Any = compile(dataclasses.replace(model, source=None), target)  # It needs no plan.
    return {**run.sizes_for(feeds or inputs(run, sizes)), **sizes}

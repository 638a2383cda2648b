"""Compiles a model: a schedule for each distinct layer, their code, and a plan for the buffers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping

from registry.dispatch import Resolution
from registry.rules import default_schedule
from registry.schedule import Task
from registry.target import Target
from registry.workload.scalar.index import Extent, product
from tuner.backends.choice import backend_for
from tuner.build.arena import buffers_of, numbered, requirements_of, undominated
from tuner.build.compiled import CompiledModel
from tuner.build.compilers import Compilers
from tuner.build.growth import GrowingArrays
from tuner.build.origin import Origin, require_layers_defined, weight_keys
from tuner.build.packings import open_packings
from tuner.build.special import SpecialCases
from tuner.graph.model import Layer, LayerKey, Model
from tuner.graph.tensors import Weight, storage
from tuner.kernel.selection import Selection, select
from tuner.serving.blueprint import Blueprint, Call, Growth
from tuner.serving.executor import Executor, Weights


def build(
    model: Model, target: Target, known: Mapping[LayerKey, Selection] | None = None
) -> CompiledModel:
    """The open dispatch blocks are asked about each task whose selection is not `known`."""
    growing, places, keys = GrowingArrays(model), numbered(model), weight_keys(model)
    selections, kernels = dict(known or {}), dict[object, tuple[int, Selection]]()
    counts = Counter(layer.key for layer in model.layers)
    packings = open_packings.get()
    choose = packings.select if packings else select

    def call(layer: Layer, result: int, *, appends: bool = False) -> Call:
        pairs = zip(layer.workload.inputs, layer.sources, strict=True)
        constants = {x.name: keys[source] for x, source in pairs if isinstance(source, Weight)}
        within = growing.within(layer)
        task = Task(
            layer.workload, target, weight=counts[layer.key] or 1, footprint=model.footprint
        )
        if (kernel := (layer.key, *within.items())) not in kernels:
            if appends:  # A short copy, and no task of the model's.
                default = Resolution("default", task, default_schedule(task.workload, target))
                selection = select(task, constants, default)
            else:
                selection = selections.get(layer.key) or choose(task, constants)
                selections[layer.key] = selection
            kernels[kernel] = len(kernels), selection
            compilers.submit(selection.schedules, constants, within)
        arguments = (places[storage(x)] for x in layer.arguments)
        return Call(layer.name, kernels[kernel][0], (*arguments, result), constants)

    with Compilers(target, len(model.tasks)) as compilers:
        calls = tuple(call(layer, places[layer.result]) for layer in model.layers)
        growths = tuple(
            Growth(x.past, x.present, x.axis, x.position, call(x.append, n, appends=True))
            for n, x in enumerate(growing.joinings, len(places))
        )
        buffers = buffers_of(model)
        codes = compilers.results()

    chosen = [selection for _, selection in kernels.values()]
    selectors = tuple(selection.selector for selection in chosen)
    head = repr(model)[1:-1], buffers, requirements_of(model), selectors, calls, growths
    blueprint = Blueprint(*head, growing.extents, *_guards(model))
    by_key, watched = {key: x for x, key in keys.items()}, [x for x in chosen if x.misses]
    counted = any(x.misses and x.misses.counters for x in watched)
    executor = Executor(
        *(blueprint, target, backend_for(target), codes),
        Weights(lambda key: by_key[key].read(), {}, packings.arrays if packings else None),
        functools.partial(require_layers_defined, model),
        lambda sizes: [selection.choose(sizes) for selection in watched],
        "all" if counted else "doublings" if watched else "none",
    )
    special = SpecialCases(model, functools.partial(build, target=target))
    origin = Origin(model, selections)
    return CompiledModel(executor, lambda: origin, special.find)


def _guards(model: Model) -> tuple[tuple[Extent, ...], tuple[Extent, ...]]:
    """The dynamic extents of the layers' tensors, and the largest products of a tensor's."""
    workloads = (task.workload for task in model.tasks if task.workload.dims)
    spaces = dict.fromkeys(x.extents for w in workloads for x in (*w.inputs, *w.stages))
    extents = dict.fromkeys(n for space in spaces for n in space if not isinstance(n, int))
    return tuple(extents), undominated(map(product, spaces))

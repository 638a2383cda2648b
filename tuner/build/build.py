"""Compiles a model: a schedule for each distinct layer, their code, and a plan for the buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from registry.errors import ModelError
from registry.target import Target
from registry.workload.scalar.index import Extent, product
from tuner.backends.choice import backend_for
from tuner.build.arena import buffers_of, numbered, requirements_of, undominated
from tuner.build.compiled import CompiledModel
from tuner.build.compilers import Compilers
from tuner.build.denormals import weight_reader
from tuner.build.growth import GrowingArrays
from tuner.build.in_place import overwrites_in, updating_in_place
from tuner.build.kernels import Kernels
from tuner.build.origin import Origin, early_keys, require_layers_defined
from tuner.build.packings import open_packings
from tuner.build.plans import unplanned
from tuner.build.served import ServedPlan
from tuner.build.special import SpecialCases
from tuner.graph.model import LayerKey, Model
from tuner.graph.passes.padding.trim import Part, trimming
from tuner.graph.sizes import Sizes, fixed
from tuner.kernel.samples import LateMisses
from tuner.kernel.selection import Selection
from tuner.serving.blueprint import Blueprint, Growth, Padding
from tuner.serving.controls import with_buffers
from tuner.serving.executor import Executor, Weights


def build(
    model: Model,
    target: Target,
    known: Mapping[LayerKey, Selection] | None = None,
    plan: Callable[[], ServedPlan] | None = None,
) -> CompiledModel:
    """The open dispatch blocks are asked about each task whose selection is not `known`."""
    device, lean = backend_for(target), updating_in_place(model)
    growing, routine = GrowingArrays(lean), lean.wiring.routine
    if routine and not device.is_native:
        raise ModelError(
            f"{model.name} cannot run on '{target}', since its data decides a size, a branch or a "
            "loop, which only a CPU can follow. With fallback=True, another runtime takes those."
        )
    trimmed = trimming(model) if device.is_native and not (growing.joinings or routine) else None
    parts = trimmed.parts if trimmed else [Part(x, n) for n, x in enumerate(lean.layers)]
    program = replace(lean, layers=tuple(part.layer for part in parts))
    places, packings = numbered(program), open_packings.get()
    with Compilers(target, len(model.tasks)) as compilers:
        kernels = Kernels(model, target, known or {}, places, compilers, packings)
        calls = tuple(x for part in parts for x in kernels.calls(part, growing.within(part.layer)))
        growths = tuple(
            Growth(*x[:4], kernels.append(x, n, growing), x.is_rewritten)
            for n, x in enumerate(growing.joinings, len(places))
        )
        buffers, padding = buffers_of(program, trimmed and trimmed.table), None
        codes = compilers.results()
    if trimmed:
        position = 1 + next(n for n, x in enumerate(calls) if x.places[-1] == places[trimmed.table])
        padding = Padding(position, places[trimmed.table], *trimmed.tokens[2:])

    selectors = tuple(selection.selector for selection in kernels.chosen)
    head = repr(model)[1:-1], buffers, requirements_of(model), selectors, calls, growths
    routine = with_buffers(routine, places.__getitem__)
    blueprint = Blueprint(
        *head,
        growing.extents,
        *_guards(model),
        padding,
        overwrites_in(model if trimmed else lean),
        initial=model.graph.initial if model.graph else {},
        routine=routine,
        late=model.late,
    )
    watched = [x for x in kernels.selections.values() if x.misses]
    counted = any(x.misses and x.misses.counters for x in watched)
    executor = Executor(
        *(blueprint, target, device, codes),
        Weights(weight_reader(model, kernels.keys), {}, packings.arrays if packings else None),
        functools.partial(require_layers_defined, model),
        functools.partial(_notice, watched, set(early_keys(model))),
        "all" if counted else "doublings" if watched else "none",
        LateMisses.heeded([x.misses for x in watched if x.misses]),
    )
    special = SpecialCases(model, functools.partial(build, target=target))
    origin = Origin(model, kernels.selections, functools.cache(plan or unplanned(model)))
    return CompiledModel(executor, lambda: origin, special.find)


def _notice(watched: Sequence[Selection], early: Set[LayerKey], sizes: Sizes) -> None:
    """Tell dispatch of a call's sizes. A late layer may have had nothing to do, or not have run."""
    for each in (x for x in watched if sizes.keys() >= {*x.dims}):
        workload = each.task.workload
        extents = [n for stage in workload.stages for n in stage.extents]
        if (workload, each.dims) in early or min(fixed([*extents, 1], sizes)) > 0:
            each.choose(sizes)


def _guards(model: Model) -> tuple[tuple[Extent, ...], tuple[Extent, ...]]:
    """The dynamic extents of the early layers' tensors, and the largest products of a tensor's."""
    workloads = (workload for workload, dims in early_keys(model) if dims)
    spaces = dict.fromkeys(x.extents for w in workloads for x in (*w.inputs, *w.stages))
    extents = dict.fromkeys(n for space in spaces for n in space if not isinstance(n, int))
    return tuple(extents), undominated(map(product, spaces))

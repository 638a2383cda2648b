"""What a compiled model was made from, and that as data: the first part of a saved model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from registry.schedule import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from tuner.build.arena import arguments_of, numbered, requirements_of
from tuner.build.plans import unplanned
from tuner.build.served import ServedPlan
from tuner.graph.encoding import graph_from_data, graph_to_data
from tuner.graph.model import Layer, LayerKey, Model, Wiring
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, byte_size, storage, weight
from tuner.kernel.selection import Selection, restored
from tuner.kernel.sizes import require_defined
from tuner.runtime.encoding import decoded, encoded
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Sizes
from tuner.serving import image
from tuner.serving.blueprint import Requirement
from tuner.serving.controls import with_buffers


class Origin(NamedTuple):
    model: Model
    selections: Mapping[LayerKey, Selection]
    plan: Callable[[], ServedPlan]


def weight_keys(model: Model) -> dict[Weight, str]:
    weights = (x for layer in model.layers for x in layer.sources if isinstance(x, Weight))
    return {x: f"w{n}" for n, x in enumerate(dict.fromkeys(weights))}


def early_keys(model: Model) -> list[LayerKey]:
    """Those of the layers whose sizes are known as a call starts."""
    return list(dict.fromkeys(x.key for n, x in enumerate(model.layers) if n not in model.late))


def require_layers_defined(model: Model, sizes: Sizes) -> None:
    for workload, dims in early_keys(model):
        if dims:
            require_defined(workload, {name: sizes[name] for name in dims})


def described(origin: Origin, keys: dict[Weight, str]) -> dict[str, Any]:
    """As JSON data. A layer's source is a weight's key, or the place of a buffer. `keys` gains the
    weights that only the graph has."""
    model, tasks = origin.model, {key: n for n, key in enumerate(origin.selections)}
    places = numbered(model)
    readers = {x.needs[0]: x for x in keys if len(x.needs) == 1}

    def key_of(x: Weight) -> str:
        """A layer that reads the same bytes in another shape lends its own."""
        other = readers.get(x, x)
        alike = other is not x and (byte_size(x), x.dtype) == (byte_size(other), other.dtype)
        if x not in keys and alike and x.read().tobytes() == other.read().tobytes():
            return keys[other]
        return keys.setdefault(x, f"w{len(keys)}")

    return {
        "name": model.name,
        "inputs": encoded(arguments_of(model.inputs)),
        "outputs": encoded(arguments_of(model.outputs)),
        "requirements": encoded(requirements_of(model)),
        "routine": encoded(with_buffers(model.wiring.routine, places.__getitem__)),
        "plan": origin.plan()._asdict() | {"record": None},
        "graph": model.graph and graph_to_data(model.graph, key_of),
        "tasks": [
            {"workload": each.task.workload.to_json(), "variants": each.description()}
            for each in origin.selections.values()
        ],
        "layers": [
            {
                "name": layer.name,
                "task": tasks[layer.key],
                "sources": [
                    keys[x] if isinstance(x, Weight) else places[storage(x)] for x in layer.sources
                ],
                "result": places[layer.result],
            }
            for layer in model.layers
        ],
    }


def origin_from(
    data: Mapping[str, Any], target: Target, read: Callable[[str], Array], *, traces: bool = True
) -> Origin:
    """What was `described`. `read` gives a weight's bytes. Tasks lack a selection if their steps do
    not hold on this target, or without `traces`."""
    data = data if "graph" in data else _from_format_1(data)
    inputs, outputs = (
        {x.name: Tensor("", x.shape, x.dtype) for x in decoded(data[side])}
        for side in ("inputs", "outputs")
    )
    workloads = [Workload.from_json(task["workload"]) for task in data["tasks"]]
    tensors: dict[int | str, Tensor] = dict(enumerate((*inputs.values(), *outputs.values())))

    def tensor(source: int | str, like: Tensor) -> Tensor:
        if isinstance(source, int):
            return tensors.setdefault(source, Tensor("", like.shape, like.dtype))
        shape, dtype = fixed(like.shape), like.dtype
        return tensors.setdefault(
            source, weight(shape, dtype, lambda: read(source).view(dtype).reshape(shape))
        )

    layers = []
    for layer in data["layers"]:
        workload = workloads[layer["task"]]
        sources = tuple(map(tensor, layer["sources"], workload.inputs))
        layers.append(
            Layer(layer["name"], workload, sources, tensor(layer["result"], workload.outputs[0]))
        )
    needs, routine = (decoded(data.get(x, ()), image.CLASSES) for x in ("requirements", "routine"))
    routine = with_buffers(routine, lambda place: tensor(place, Tensor("", (), "uint8")))
    wiring = Wiring(inputs, outputs, {}, needs, routine)
    graph = data["graph"] and graph_from_data(data["graph"], read)
    selections = {
        (workload, workload.dims): found
        for workload, task in zip(workloads, data["tasks"], strict=True)
        if traces and (found := restored(Task(workload, target), task["variants"]))
    }
    model, plan = Model(data["name"], tuple(layers), wiring, graph), data.get("plan")
    return Origin(
        model, selections, functools.partial(ServedPlan, **plan) if plan else unplanned(model)
    )


def _from_format_1(data: Mapping[str, Any]) -> dict[str, Any]:
    """That has no graph, and lists some fields without their names."""
    kinds = {"inputs": Argument, "outputs": Argument, "requirements": Requirement}
    named = {key: [kind(*map(decoded, x)) for x in data[key]] for key, kind in kinds.items()}
    return {**data, **{key: encoded(x) for key, x in named.items()}, "graph": None}

"""What a compiled model was made from, and that as data: the first part of a saved model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from registry.schedule import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from tuner.build.arena import arguments_of, numbered, requirements_of
from tuner.graph.model import Layer, LayerKey, Model, Source, Wiring
from tuner.graph.sizes import Requirement, fixed
from tuner.graph.tensors import Weight, storage, weight
from tuner.kernel.selection import Selection, restored
from tuner.kernel.sizes import require_defined
from tuner.runtime.encoding import decoded, encoded
from tuner.runtime.memory import Array
from tuner.runtime.program import Sizes


class Origin(NamedTuple):
    model: Model
    selections: Mapping[LayerKey, Selection]


def weight_keys(model: Model) -> dict[Weight, str]:
    weights = (x for layer in model.layers for x in layer.sources if isinstance(x, Weight))
    return {x: f"w{n}" for n, x in enumerate(dict.fromkeys(weights))}


def require_layers_defined(model: Model, sizes: Sizes) -> None:
    for workload, dims in dict.fromkeys(layer.key for layer in model.layers):
        if dims:
            require_defined(workload, {name: sizes[name] for name in dims})


def described(origin: Origin) -> dict[str, Any]:
    """As JSON data. A layer's source is a weight's key, or the place of a buffer."""
    model, tasks = origin.model, {key: n for n, key in enumerate(origin.selections)}
    places, keys = numbered(model), weight_keys(model)
    return {
        "name": model.name,
        "inputs": [[x.name, encoded(x.shape), x.dtype] for x in arguments_of(model.inputs)],
        "outputs": [[x.name, encoded(x.shape), x.dtype] for x in arguments_of(model.outputs)],
        "requirements": [
            [encoded(x.small), encoded(x.large), x.node] for x in requirements_of(model)
        ],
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
    inputs, outputs = (
        {name: Tensor("", decoded(shape), dtype) for name, shape, dtype in data[side]}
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
    needs = tuple(Requirement(decoded(a), decoded(b), node) for a, b, node in data["requirements"])
    wiring, source = Wiring(inputs, outputs, {}, needs), Source.final(inputs)
    selections = {
        (workload, workload.dims): found
        for workload, task in zip(workloads, data["tasks"], strict=True)
        if traces and (found := restored(Task(workload, target), task["variants"]))
    }
    return Origin(Model(data["name"], inputs, outputs, tuple(layers), wiring, source), selections)

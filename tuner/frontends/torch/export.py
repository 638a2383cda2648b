"""`tuner.from_torch`: a module as a model, by way of `torch.export`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _pytree as pytree

from registry.errors import ArgumentError, ModelError, WorkloadError
from registry.target import host
from tuner.frontends.torch.guards import add_guards, traced
from tuner.frontends.torch.importer import imported, without_ours
from tuner.frontends.torch.recurrence import whole_layers
from tuner.frontends.torch.site import like
from tuner.frontends.torch.threads import share_threads
from tuner.frontends.torch.translate import Signature
from tuner.frontends.torch.values import expression, is_plain, to_array
from tuner.graph.model import Model
from tuner.graph.split import SplitModel
from tuner.graph.wishes import Wishes
from tuner.planning.manual import plannable
from tuner.serving.phases import NEW_STATE, STATE
from tuner.serving.state import as_text


def from_torch(
    module: torch.nn.Module,
    example_args: tuple[Any, ...] | Mapping[str, Any] | torch.Tensor,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    *,
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    max_error: float | None = None,
) -> Model:
    """The model of a module, as `load_onnx` gives one of a file.

    `example_args` are its arguments, in order or by name, and `dynamic_shapes` is as for
    `torch.export.export`. Inputs have the names of `forward`'s parameters. What cannot be compiled
    runs in PyTorch. The weights are read when the model is compiled.

    A buffer that the module changes is an input `state.NAME` and an output `new_state.NAME`. A
    session feeds one to the other, and starts from the value that the buffer has now.
    """
    wishes = Wishes(precision, outputs=outputs, skip_padding=skip_padding, max_error=max_error)
    host.require_linux()
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(example_args, tuple | list | Mapping | torch.Tensor):
        raise ArgumentError(
            "example_args is a tuple or a dict of the module's arguments, "
            f"not a {type(example_args).__name__}"
        )
    by_name = isinstance(example_args, Mapping)
    given: Any = (example_args,) if isinstance(example_args, torch.Tensor) else example_args
    args, keywords, name = (
        () if by_name else tuple(given),
        dict(given) if by_name else {},
        type(module).__name__,
    )
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            if hasattr(dynamic_shapes, "dynamic_shapes"):  # It knows the examples by identity.
                dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, keywords)
            args, keywords = _as_arrays_lie((args, keywords))
            with whole_layers(any(isinstance(x, torch.nn.RNNBase) for x in module.modules())):
                program, conditions = traced(
                    lambda: torch.export.export(
                        module, args, keywords, dynamic_shapes=dynamic_shapes
                    )
                )
            program = program.run_decompositions(
                without_ours(torch.export.default_decompositions().materialize())
            )
    except Exception as error:  # Tracing runs the module's own code.
        raise ModelError(f"torch.export cannot trace {name}: {error}") from error
    signature = _signature(program, module, _specs(module, args, keywords, dynamic_shapes))
    if outputs is not None:
        state = [name for name in signature.outputs if name.startswith(NEW_STATE)]
        wishes = replace(wishes, outputs=[*dict.fromkeys((*outputs, *state))])
    try:
        add_guards(program, conditions)
        model = imported(name, program.graph_module, signature, wishes).model
    except (ModelError, WorkloadError) as error:
        raise ModelError(f"cannot convert {name}: {error}") from None
    if isinstance(model, SplitModel):
        share_threads()
    return plannable(model)


def _as_arrays_lie(examples: Any) -> Any:
    """A graph may rely on its examples' strides, and on two of them being one tensor. A model's
    inputs are separate and in plain layout."""
    seen: set[int] = set()

    def plain(x: torch.Tensor) -> torch.Tensor:
        is_new = id(x) not in seen
        seen.add(id(x))
        if not is_plain(x) or (is_new and x.is_contiguous() and not x.storage_offset()):
            return x
        return x.clone(memory_format=torch.contiguous_format)

    return pytree.tree_map_only(torch.Tensor, plain, examples)


def _specs(
    module: Any, args: tuple[Any, ...], keywords: dict[str, Any], given: Any
) -> Mapping[str, Any]:
    """What `dynamic_shapes` says of each parameter."""
    if isinstance(given, tuple | list):
        names = inspect.signature(module.forward).bind(*args, **keywords).arguments
        return dict(zip(names, given, strict=False))
    return given if isinstance(given, Mapping) else {}


def _signature(program: Any, module: Any, specs: Mapping[str, Any]) -> Signature:
    nodes = {node.name: node for node in program.graph.nodes}
    held = {**program.state_dict, **program.constants}
    inputs, weights, dims, initial = {}, {}, dict[Any, str](), {}
    specs_out = program.graph_signature.output_specs
    given = list(zip(specs_out, program.graph.output_node().args[0], strict=True))
    changed = {
        _changed_buffer(module, spec): node
        for spec, node in given
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
    }
    for spec in program.graph_signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind is InputKind.TOKEN:  # It only orders the operators that have effects.
            weights[node] = torch.empty(0)
        elif spec.kind is InputKind.BUFFER and spec.target in changed:
            inputs[STATE + spec.target] = node
            if (value := held[spec.target].cpu()).any():
                initial[STATE + spec.target] = as_text(to_array(value))
        elif spec.kind is not InputKind.USER_INPUT:
            weights[node] = held[spec.target]
        elif isinstance(like(node), torch.Tensor):
            name = next((x for x in specs if x.lower() == node.name), node.name)
            inputs[name], sizes = node, specs.get(name) or ()
            for axis, dim in sizes.items() if isinstance(sizes, Mapping) else enumerate(sizes):
                if label := dim if isinstance(dim, str) else getattr(dim, "__name__", None):
                    dims.setdefault(expression(like(node).shape[axis]), label)
        elif isinstance(like(node), torch.SymInt):
            raise ModelError(
                f"the argument {node.name!r} is a dynamic number, and a model's inputs are "
                "arrays: pass it as a tensor, or leave it out of dynamic_shapes"
            )
        else:
            weights[node] = like(node)
    returned = [node for spec, node in given if spec.kind is OutputKind.USER_OUTPUT]
    results = pytree.tree_unflatten(returned, program.call_spec.out_spec)
    outputs = {}
    for path, node in pytree.tree_flatten_with_path(results)[0]:
        if isinstance(node, fx.Node):
            outputs[_output_name(path, inputs)] = node
    outputs |= {NEW_STATE + name: node for name, node in changed.items()}
    return Signature(inputs, weights, outputs, dims, in_memory_order=False, initial=initial)


def _changed_buffer(module: Any, spec: Any) -> str:
    """A norm that is still learning has nearly always been left so by mistake."""
    name = f"{type(module).__name__} changes {spec.target} as it runs"
    if spec.kind is not OutputKind.BUFFER_MUTATION:
        raise ModelError(f"{name}, which is no buffer: register it as one, or return its new value")
    if isinstance(module.get_submodule(spec.target.rpartition(".")[0]), _NormBase):
        raise ModelError(f"{name}: call .eval() first")
    return str(spec.target)


def _output_name(path: Any, taken: Mapping[str, object]) -> str:
    """`output`, `output_0`, or a result's own key."""
    keys = [str(getattr(x, "key", getattr(x, "name", getattr(x, "idx", "")))) for x in path]
    named = bool(keys) and not keys[0].isdigit() and "_".join(keys) not in taken
    return "_".join(keys if named else ["output", *keys])

"""From a graph of Dynamo's to a functional one of ATen's operators, by PyTorch's AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import descriptors
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from tuner.frontends.torch.importer import decompositions
from tuner.frontends.torch.keys import example
from tuner.frontends.torch.recurrence import KINDS, whole_layers
from tuner.frontends.torch.site import like, operator_name
from tuner.frontends.torch.values import is_dense, is_plain, is_usual, order_of

_BLIND_TO_STRIDES = {torch.cat, "dim", "numel", "size"}

Compiler = Callable[[fx.GraphModule, Sequence[int]], Callable[[list[Any]], Any]]


class Traced(NamedTuple):
    """If it `stands_alone`, the `module` takes the arguments of Dynamo's graph. It gives new values
    for those that are `written`, and then that graph's results.

    Otherwise it is right only between PyTorch's own steps, which `wrapped` takes: for arguments
    that overlap or change their shapes, subclasses, or operators with effects. There is no module
    if PyTorch runs the graph itself, for the sake of gradients.
    """

    module: fx.GraphModule | None
    written: tuple[int, ...]
    stands_alone: bool
    wrapped: Callable[..., Any]


def trace(
    source: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler | None = None
) -> Traced:
    """`compiler` gives what `wrapped` calls, from the module and the positions of its weights."""
    context, found = TracingContext.get(), list[tuple[fx.GraphModule, Any]]()
    guards = len(context.guards_context.aotautograd_guards)

    def stands_alone(module: fx.GraphModule, facts: Any) -> bool:
        is_guarded = len(context.guards_context.aotautograd_guards) > guards
        return not is_guarded and _needs_no_steps(module, facts, len(inputs))

    def for_inference(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        found.append((module, facts := TracingContext.get().fw_metadata))
        assert facts is not None
        _tie_lengths(module.graph)
        if compiler is None or stands_alone(module, facts):
            return _in_pytorch(module)
        static = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return compiler(module, sorted(static))

    with whole_layers(any(node.target in KINDS for node in source.graph.nodes)):
        wrapped: Callable[..., Any] = aot_autograd(
            fw_compiler=_in_pytorch,
            inference_compiler=for_inference,
            decompositions=decompositions(),
        )(source, inputs)
    if not found:
        return Traced(None, (), False, wrapped)
    module, facts = found[0]
    if is_alone := stands_alone(module, facts):
        _return_arguments(module.graph, facts)
    return Traced(module, tuple(facts.mutated_inp_runtime_indices), is_alone, wrapped)


def _return_arguments(graph: fx.Graph, facts: Any) -> None:
    """Where the graph returns an argument that it has written to, as after `self.count += 1`."""
    given, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    for n, x in enumerate(facts.output_info, len(facts.mutated_inp_runtime_indices)):
        if x.output_type is OutputType.is_input:
            results[n] = given[x.base_idx]
    output.args = (tuple(results),)


def without_gaps(source: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Arguments that are only joined to something are traced as if they were dense, and the graph
    says so from now on. Or else a cache with room and one without would each need a graph."""
    found = list(inputs)
    for n, node in enumerate(source.graph.find_nodes(op="placeholder")):
        x, uses = example(node), {user.target for user in node.users}
        is_joined = type(x) is FakeTensor and torch.cat in uses and uses <= _BLIND_TO_STRIDES
        if is_joined and is_plain(x) and not x.is_neg() and not x.requires_grad:
            order = order_of(x)
            if is_usual(order) and not is_dense(x, order):
                with TracingContext.get().fake_mode:  # type: ignore[union-attr]
                    found[n] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                node.meta["example_value"] = found[n]
    return found


def _tie_lengths(graph: fx.Graph) -> None:
    """Attention has as many values as keys, which PyTorch's tracing does not look at. Comparing
    the two leaves a guard, and one symbol for both."""
    for node in graph.nodes:
        if operator_name(node).startswith("_scaled_dot_product"):
            keys, values = map(like, node.args[1:3])
            bool(keys.shape[-2] == values.shape[-2])


def _in_pytorch(module: fx.GraphModule, *_: object) -> Callable[..., Any]:
    function: Callable[..., Any] = make_boxed_func(module.forward)
    return function


def _needs_no_steps(module: fx.GraphModule, facts: Any, count: int) -> bool:
    written = facts.mutated_inp_runtime_indices
    given = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
    plain = list(map(descriptors.PlainAOTInput, range(count)))
    results = [
        *(descriptors.InputMutationAOTOutput(descriptors.PlainAOTInput(n)) for n in written),
        *map(descriptors.PlainAOTOutput, range(len(facts.output_info))),
    ]
    views = (x for x in facts.output_info if x.output_type is not OutputType.is_input)
    return (
        given == plain
        and list(module.graph.output_node().meta.get("desc", ())) == results
        and facts.grad_enabled_mutation is None
        and not any(
            x.mutates_metadata or x.mutation_inductor_storage_resize for x in facts.input_info
        )
        and not any(x.base_idx in written for x in views)
    )

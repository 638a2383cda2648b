"""Traces the identical blocks of a graph once, such as the layers of a transformer.

A block is the nodes of one call of a module. The first of each kind is traced alone. The rest of
the graph is traced with an opaque operator for each block, which a copy of that trace replaces.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import TracingContext
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from tuner.frontends.torch.keys import example, kind_of, spelled
from tuner.frontends.torch.site import like
from tuner.frontends.torch.tracing import Traced, trace
from tuner.frontends.torch.views import fills_storage, memory_of, reads_storage

_LEAST_SPARED = 24  # Nodes. Fewer are traced sooner than another trace starts.
_STACK = "nn_module_stack"
# Functions that give nothing, and leave the tracing of later nodes as it is.
_HARMLESS = ("setitem", "_check", "_assert_async", "_assert_scalar", "_log_api_usage_once")


class _Block(NamedTuple):
    nodes: Sequence[fx.Node]
    operands: Sequence[fx.Node]
    results: Sequence[fx.Node]


class _Use(NamedTuple):
    """A block, with the `first` of its kind and the trace of that."""

    block: _Block
    first: _Block
    module: fx.GraphModule
    written: Sequence[int]


_uses = contextvars.ContextVar[Sequence[_Use]]("blocks")


def trace_by_blocks(source: fx.GraphModule, inputs: Sequence[Any]) -> Traced | None:
    """None if it has no blocks to spare, or does not stand alone. The graph must have a key."""
    nodes = [node for node in source.graph.nodes if node.op not in ("placeholder", "output")]
    if not all(map(_can_move, nodes)):
        return None
    kinds = _repeated([nodes], _stacks(nodes), _in_other_modes(nodes), depth=0)
    uses = [use for kind in kinds for use in _traced_once(kind)]
    if not uses:
        return None
    token = _uses.set(uses)
    try:
        outer = trace(_outlined(source, uses), inputs)
    finally:
        _uses.reset(token)
    if outer.module is None or not outer.stands_alone:
        return None
    return outer._replace(module=_spliced(outer.module, uses))


def _can_move(node: fx.Node) -> bool:
    """Sizes from data have symbols of their own, and an unknown function may set a mode."""
    if node.op == "get_attr" or node.target == "storage_offset":
        return False
    if (value := example(node)) is not None:
        leaves = pytree.tree_leaves(value)
        return not any(
            isinstance(x, torch.SymFloat) or free_unbacked_symbols(x)
            for x in leaves
            if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        )
    modes = (_enter_autocast, _exit_autocast, torch._C._set_grad_enabled)
    is_harmless = getattr(node.target, "__name__", "") in _HARMLESS
    return node.op == "call_method" or node.target in modes or is_harmless


def _in_other_modes(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes after which autocast or the mode of gradients is not as the graph began."""
    found, depth, grad = set(), 0, torch.is_grad_enabled()
    for node in nodes:
        depth += (node.target is _enter_autocast) - (node.target is _exit_autocast)
        grad = bool(node.args[0]) if node.target is torch._C._set_grad_enabled else grad
        if depth or grad != torch.is_grad_enabled():
            found.add(node)
    return found


def _stacks(nodes: Sequence[fx.Node]) -> dict[fx.Node, list[str]]:
    """The calls that each is in. What Dynamo has added goes with the node before it."""
    found, last = {}, list[str]()
    for node in nodes:
        found[node] = last = list(
            node.meta.get(_STACK) or ([] if "stack_trace" in node.meta else last)
        )
    return found


def _repeated(
    runs: Sequence[Sequence[fx.Node]],
    stacks: Mapping[fx.Node, Sequence[str]],
    in_other_modes: set[fx.Node],
    depth: int,
) -> Iterator[list[_Block]]:
    """The kinds of block among the calls at this depth, and inside the calls that are of none."""
    kinds: dict[object, list[_Block]] = defaultdict(list)
    for run in runs:
        for call, nodes in itertools.groupby(run, lambda node: stacks[node][depth : depth + 1]):
            if call:
                block = _block_of(list(nodes))
                is_usable = in_other_modes.isdisjoint((block.nodes[0].prev, block.nodes[-1]))
                kinds[is_usable and _likeness(block)].append(block)
    others = []
    for likeness, blocks in kinds.items():
        if likeness and (len(blocks) - 1) * len(blocks[0].nodes) >= _LEAST_SPARED:
            yield blocks
        else:
            others += [block.nodes for block in blocks]
    if others:
        yield from _repeated(others, stacks, in_other_modes, depth + 1)


def _block_of(nodes: Sequence[fx.Node]) -> _Block:
    inside = set(nodes)
    operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    return _Block(nodes, list(operands), [x for x in nodes if not inside.issuperset(x.users)])


def _likeness(block: _Block) -> object:
    """Equal for blocks that are the same at this call's sizes. None if it cannot be a block."""
    operands, results = (list(map(example, x)) for x in (block.operands, block.results))
    if not results or not all(isinstance(x, torch.Tensor) for x in results):
        return None
    if not all(isinstance(x, torch.Tensor | torch.SymInt) for x in operands):
        return None
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if not tensors or any(x.layout is not torch.strided for x in tensors):
        return None
    if any(getattr(x, "constant", None) is not None for x in (*tensors, *results)):
        return None  # Tracing may read its value, which it could not see across the block's edge.
    return (
        tuple(spelled(block.nodes, block.operands)),
        tuple(block.nodes.index(node) for node in block.results),
        tuple(
            tuple(n if isinstance(n, int) else (n.node.hint,) for n in _sizes(x)) for x in operands
        ),
    )


def _sizes(value: Any) -> Sequence[Any]:
    if isinstance(value, torch.SymInt):
        return [value]
    return [*value.shape, *value.stride(), value.storage_offset()]


def _traced_once(blocks: Sequence[_Block]) -> list[_Use]:
    """Each layer of a cache has a symbol of its own for its length. Comparing those leaves guards
    that they are equal, after which one trace holds for all."""
    first = blocks[0]
    values = list(map(example, first.operands))
    for block in blocks[1:]:
        for ours, theirs in zip(values, map(example, block.operands), strict=True):
            all(a == b for a, b in zip(_sizes(ours), _sizes(theirs), strict=True))
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in first.operands}
    for node in first.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in first.results))
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        inputs = [
            _new_like(x, x.requires_grad) if isinstance(x, torch.Tensor) else x for x in values
        ]
    module, written, stands_alone, _ = trace(fx.GraphModule(torch.nn.Module(), graph), inputs)
    if module is None or not stands_alone or not _is_opaque(module):
        return []
    kinds = list(map(kind_of, values))
    return [
        _Use(block, first, module, written)
        for block in blocks
        if [kind_of(example(node)) for node in block.operands] == kinds
        and not (written and _overlap(list(map(example, block.operands))))
    ]


def _is_opaque(module: fx.GraphModule) -> bool:
    """Whether nothing outside can tell it from an operator that gives new tensors."""
    given = [like(node) for node in module.graph.find_nodes(op="placeholder")]
    results = _results(module)
    return (
        all(map(fills_storage, results))
        and not _overlap([*given, *results])
        and not any(map(reads_storage, module.graph.nodes))
    )


def _overlap(values: Sequence[Any]) -> bool:
    places = [memory_of(x) for x in values if isinstance(x, torch.Tensor)]
    return len(set(places)) < len(places)


def _results(module: fx.GraphModule) -> list[torch.Tensor]:
    return list(map(like, module.graph.output_node().args[0]))  # type: ignore[arg-type]


def _new_like(x: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=requires_grad
    )


@functools.cache
def _opaque() -> Any:
    """An operator that only tracing ever calls."""
    name = "tunebook::block"
    torch.library.define(name, "(Tensor[] tensors, SymInt[] sizes, int use) -> Tensor[]")

    def results(tensors: object, sizes: object, use: int) -> list[torch.Tensor]:
        return list(map(_new_like, _results(_uses.get()[use].module)))

    torch.library.register_fake(name, results)
    return torch.ops.tunebook.block.default


def _outlined(source: fx.GraphModule, uses: Sequence[_Use]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inside = {node: n for n, use in enumerate(uses) for node in use.block.nodes}
    for node in source.graph.nodes:
        if node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node is (use := uses[inside[node]]).block.nodes[0]:
            operands = use.block.operands
            tensors = [copies[x] for x in operands if isinstance(example(x), torch.Tensor)]
            sizes = [copies[x] for x in operands if isinstance(example(x), torch.SymInt)]
            call = graph.call_function(_opaque(), (tensors, sizes, inside[node]))
            parts = (graph.call_function(operator.getitem, (call, n)) for n in itertools.count())
            for position, part in zip(use.written, parts, strict=False):
                graph.call_method("copy_", (copies[operands[position]], part))
            copies.update(zip(use.block.results, parts, strict=False))
    return fx.GraphModule(torch.nn.Module(), graph)


def _spliced(outer: fx.GraphModule, uses: Sequence[_Use]) -> fx.GraphModule:
    graph = outer.graph
    for call in graph.find_nodes(op="call_function", target=_opaque()):
        tensors, sizes, use = iter(call.args[0]), iter(call.args[1]), uses[call.args[2]]
        given = use.module.graph.find_nodes(op="placeholder")
        copies = {x: next(tensors if isinstance(like(x), torch.Tensor) else sizes) for x in given}
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(use.module.graph, copies)
        pairs = zip(use.first.nodes, use.block.nodes, strict=True)
        stacks = {_innermost(ours): theirs.meta.get(_STACK) for ours, theirs in pairs}
        for node, copy in copies.items():
            if node.op == "get_attr":
                copy.target = f"block{call.args[2]}{node.target}"
                setattr(outer, copy.target, getattr(use.module, node.target))
            if node.op != "placeholder":
                copy.meta[_STACK] = stacks.get(_innermost(node))
        for part in list(call.users):
            results[part.args[1]].meta["val"] = like(part)  # Each result has memory of its own.
            part.replace_all_uses_with(results[part.args[1]])
            graph.erase_node(part)
        graph.erase_node(call)
    outer.recompile()
    return outer


def _innermost(node: fx.Node) -> str:
    return next(reversed(node.meta.get(_STACK) or {}), "")

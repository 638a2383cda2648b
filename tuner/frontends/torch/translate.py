"""Turns a functional ATen graph into ours. What it cannot express stays with PyTorch.

Where a tensor passes between PyTorch and our kernels, its axes are in the order of its memory.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sympy import sympify
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import _get_qualified_name as qualified_name
from torch.utils import _pytree as pytree

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent, Index
from tuner.frontends.torch.constants import Constants
from tuner.frontends.torch.operators import may_measure, translator_for
from tuner.frontends.torch.site import Site, like, operator_name, require
from tuner.frontends.torch.values import (
    Order,
    dtype_name,
    expression,
    extent_of,
    inverse_of,
    is_plain,
    is_usual,
    order_of,
    slack_of,
)
from tuner.frontends.torch.views import fills_storage, reads_storage, views_behind
from tuner.graph.data import Data, size_array
from tuner.graph.graph import External, Node, Region, Source
from tuner.graph.operators.checks import CheckSize
from tuner.graph.operators.movement import Identity, Transpose
from tuner.graph.split import size_input

_MEASURES = ("sym_numel", "sym_size", "sym_storage_offset", "sym_stride")


class Signature(NamedTuple):
    """`inputs` and `outputs` are by the names that callers use. Unless `in_memory_order`, callers
    give and take them with their axes in the usual order. `dims` names some symbols.
    The input of an integer that is `negative` tells how far that lies below -1.
    `initial` is as in a `Graph`."""

    inputs: Mapping[str, fx.Node]
    weights: Mapping[fx.Node, Any]
    outputs: Mapping[str, fx.Node]
    dims: Mapping[Any, str]
    in_memory_order: bool
    negative: frozenset[fx.Node] = frozenset()
    initial: Mapping[str, str] = {}


class Boundary(NamedTuple):
    """A value as it passes to or from PyTorch. Without an `order`, it is no array."""

    name: str
    order: Order | None
    like: Any


class Step(NamedTuple):
    """A node that PyTorch runs, after taking the `views` that only it sees. `writes` has an entry
    for each part of its result."""

    node: fx.Node
    views: Sequence[fx.Node]
    reads: Mapping[fx.Node, Boundary]
    writes: Sequence[Boundary]
    types: Mapping[str, Tensor | None]


class Translation:
    """`types`, `data` and `nodes` are the graph's inputs, constants and nodes."""

    def __init__(self, module: fx.GraphModule, signature: Signature, device: str) -> None:
        self.signature, self._device = signature, device
        self.constants = Constants({**signature.weights, **_attributes(module.graph, module)})
        self.types: dict[str, Tensor] = {}
        self.data: dict[str, Data] = {}
        self.nodes: list[Node] = []
        self.unflattened: dict[fx.Node, tuple[str, list[Extent]]] = {}
        self.dims: dict[Any, Extent] = {}
        self.inputs: dict[str, Boundary] = {}
        self._names: dict[fx.Node, str] = {}
        self._parts: dict[fx.Node, Sequence[str | Boundary]] = {}  # Of those with several results
        self._arrived: dict[fx.Node, Boundary] = {}
        self._left: dict[fx.Node, Boundary] = {}
        self._theirs: set[fx.Node] = set()  # Results of steps, but for those that sizes tell
        self._measuring: set[fx.Node] = set()  # Those in whose results a size first shows
        self._serial = itertools.count()

        self._take_inputs()
        self._translate_all(module.graph)
        self.outputs = {name: self._given_out(node) for name, node in signature.outputs.items()}

    def in_pytorch(self, node: fx.Node, reason: str) -> Region:
        """What stands for a node that has been translated, if that turns out not to compile."""
        self.nodes, self._left = [], {}
        ours = [self._names[node]] if node in self._names else self._parts.get(node, [])
        site = self._site(node)
        for name, part in zip(ours, self._external(node, reason).writes, strict=False):
            if isinstance(name, str) and name.startswith(f"%{node.name}\0"):
                site.emit_as(name, Identity(), _as_usual(site, part))
        if node in self.unflattened:
            name, shape = self.unflattened[node]
            site.emit_as(name, Identity(), site.reshaped(self._names[node], shape))
        self._keep(site)
        return Region(self.data, tuple(self.nodes), ())

    def extent(self, size: Any) -> Extent:
        size = like(size)
        if isinstance(size, Index) or type(size) is int:
            return size
        require(isinstance(size, torch.SymInt), "a number that comes from data")
        return extent_of(expression(size), self.dims)

    def slack(self, holds: Any) -> Extent:
        require(holds not in self._theirs, "a condition on a number from data")
        value = like(holds)
        return slack_of(
            value.node.expr if isinstance(value, torch.SymBool) else sympify(value), self.dims
        )

    def new_dim(self, node: fx.Node, size: Any) -> str | None:
        if not free_unbacked_symbols(expression(size)):
            return None
        if name := self._name_dim(size, f"{node.name}_size{len(self.dims)}"):
            self._measuring.add(node)
        return name

    def region(self, node: fx.Node, graph: fx.Node, operands: Sequence[Any]) -> Region:
        module, own, copies = self.constants.value(graph), fx.Graph(), dict[fx.Node, fx.Node]()
        results: Any = own.graph_copy(module.graph, copies)
        for each in own.nodes:
            each.name = f"{node.name}_{next(self._serial)}_{each.name}"
        self.constants.add(_attributes(own, module))
        for given, operand in zip(own.find_nodes(op="placeholder"), operands, strict=True):
            if isinstance(operand, str):
                self._names[given] = operand
            elif operand in self.constants:
                self.constants.add({given: self.constants.value(operand)})
            elif isinstance(like(operand), torch.Tensor):
                self._names[given] = self.name_of(operand)
        outside, self.nodes = (self.nodes, dict(self.dims)), []
        try:
            self._translate_all(own)
            names = tuple(map(self.name_of, pytree.tree_leaves(results)))
            nodes = [replace(x, sources=()) for x in self.nodes]
            read = {*names, *(name for x in nodes for name in x.inputs)}
            for each in list(nodes):  # Conditions on sizes are such steps, which nothing reads.
                if isinstance(step := each.operator, External):
                    is_idle = not step.is_needed and read.isdisjoint(each.outputs)
                    require(is_idle, f"{step.label} in a branch or a loop")
                    nodes.remove(each)
            return Region({}, tuple(nodes), names)
        finally:
            self.nodes, self.dims = outside

    def name_of(self, node: fx.Node) -> str:
        if node not in self._names:
            require(is_plain(like(node)), "a value of this type")
            require(node in self.constants, "a value on another device")
            self._names[node] = f"%{node.name}"
            self.data[self._names[node]] = self.constants.data(node)
        return self._names[node]

    def _take_inputs(self) -> None:
        """A dimension that is no whole axis of a tensor comes as an empty array."""
        inputs = self.signature.inputs
        tensors = {
            name: node for name, node in inputs.items() if isinstance(like(node), torch.Tensor)
        }
        for name, node in tensors.items():
            for axis, size in enumerate(like(node).shape):
                self._name_dim(size, f"{name}_{axis}")
        for name, node in inputs.items():
            if name not in tensors and self._name_dim(like(node), name):
                self.types.update([size_input(name)])
                if node in self.signature.negative:
                    self.dims[expression(like(node))] = -1 - te.dim(name)
        for name, node in tensors.items():
            require(is_plain(like(node)), f"an input of {like(node).dtype} in {like(node).layout}")
            order = (
                order_of(like(node))
                if self.signature.in_memory_order
                else tuple(range(like(node).ndim))
            )
            self.types[name] = self._type(like(node), order, name)
            self.inputs[name] = Boundary(name, order, like(node))
            self._arrives(node, self.inputs[name])

    def _name_dim(self, size: Any, otherwise: str) -> str | None:
        if not isinstance(size, torch.SymInt) or not (symbol := expression(size)).is_Symbol:
            return None
        if symbol in self.dims:
            return None
        name = "".join(
            c if c.isalnum() else "_" for c in self.signature.dims.get(symbol, otherwise)
        )
        self.dims[symbol] = te.dim(name)
        return name

    def _type(self, value: torch.Tensor, order: Order, name: str) -> Tensor:
        """A size that nothing before it tells is a new dimension."""
        shape = []
        for axis in order:
            self._name_dim(size := value.shape[axis], f"{name}_{axis}")
            try:
                shape.append(self.extent(size))
            except ModelError:
                self.dims[expression(size)] = te.dim(f"{name}_{axis}")
                shape.append(self.extent(size))
        return te.placeholder(shape, dtype_name(value.dtype))

    def _site(self, node: fx.Node) -> Site:
        """One for passing the node's value to or from PyTorch."""
        return Site(node, self, f"%{node.name} {next(self._serial)}")

    def _arrives(self, node: fx.Node, boundary: Boundary) -> None:
        self._arrived[node] = boundary
        if boundary.order is not None and boundary.like.device.type == self._device:
            self._names[node] = _as_usual(site := self._site(node), boundary)
            self._keep(site)

    def _leaves(self, node: fx.Node, in_memory_order: bool = True) -> Boundary:
        """A value of ours, in PyTorch's own type and layout."""
        value, site = like(node), self._site(node)
        if not isinstance(value, torch.Tensor):
            boundary = Boundary(site.constant(size_array([self.extent(node)], ())), (), value)
        else:
            order = order_of(value) if in_memory_order else tuple(range(value.ndim))
            name = self.name_of(node)
            name = name if is_usual(order) else site.emit(Transpose(order), name)
            boundary = Boundary(site.cast(name, dtype_name(value.dtype)), order, value)
        self._keep(site)
        return boundary

    def _given_out(self, node: fx.Node) -> Boundary:
        as_it_lies = self.signature.in_memory_order
        boundary = self._arrived.get(node) or self._left.get(node)
        if boundary is None or not (as_it_lies or is_usual(boundary.order or ())):
            return self._leaves(node, as_it_lies)
        return boundary

    def _translate_all(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            is_work = node.op == "call_function" and node not in self._arrived
            if is_work and not self.constants.admit(node):
                self._translate(node)

    def _translate(self, node: fx.Node) -> None:
        if node.target is operator.getitem and node.args[0] in self._parts:
            part = self._parts[node.args[0]][node.args[1]]  # type: ignore[index]
            if isinstance(part, Boundary):
                self._theirs.add(node)
                self._arrives(node, part)
            else:
                self._names[node] = part
            return
        try:
            if self._follows_from_sizes(node) and not isinstance(like(node), bool | torch.SymBool):
                self.extent(node)
            elif "guard" in node.meta or operator_name(node) == "_assert_scalar":
                self._check_sizes(node)
            elif operator_name(node) != "_assert_tensor_metadata":  # Tracing has checked that.
                self._compile(node)
        except ModelError as error:
            self._leave_to_pytorch(node, str(error))

    def _follows_from_sizes(self, node: fx.Node) -> bool:
        """Of a number. One that a step has a part in is left to PyTorch, since its symbol may have
        been replaced by what an assertion has yet to confirm."""
        return (
            isinstance(like(node), int | torch.SymInt | torch.SymBool)
            and operator_name(node) in ("", *_MEASURES)
            and self._theirs.isdisjoint(node.all_input_nodes)
        )

    def _check_sizes(self, node: fx.Node) -> None:
        if "guard" in node.meta:
            condition, symbols = node.meta["guard"]
            dims = dict(zip(symbols, map(self.extent, node.args), strict=True))
            slack, name = slack_of(condition, dims), "torch.export"
        else:
            slack, name = self.slack(node.args[0]), str(node.args[1])
        site = Site(node, self)
        site.name = name
        site.emit(CheckSize(), site.sizes([slack]))
        self._keep(site, self._source(node))

    def _compile(self, node: fx.Node) -> None:
        translate, given = translator_for(node)
        site = Site(node, self)
        if site.result is not None:
            require(is_plain(site.result), "a result of this type")
            require(site.result.device.type == self._device, "a value on another device")
            _ = may_measure(node) or site.shape
        results = translate(site, **given)
        results = [results] if isinstance(results, str) else results
        if isinstance(like(node), torch.Tensor):
            self._names[node] = results[0]
        elif site.result is not None:
            wanted = (user.args[1] for user in node.users if user.users)
            require(all(type(n) is int and n < len(results) for n in wanted), "its further results")
            self._parts[node] = [*results, *[""] * len(like(node))]
        self._keep(site, self._source(node))

    def _source(self, node: fx.Node) -> Source:
        """With the names under which PyTorch would find the node's operands."""
        names = (
            self._arrived[x].name if x in self._arrived else self._names.get(x, "")
            for x in node.all_input_nodes
            if x not in self.constants
        )
        return Source(_label(node), tuple(names), node)

    def _views_for(self, node: fx.Node) -> list[fx.Node]:
        """A view of ours passes to PyTorch as a copy of its elements. So for an operator that reads
        the storage around them, the storage's owner passes, and PyTorch takes the views again."""
        if not reads_storage(node):
            return []
        owner, *views = views_behind(node)
        is_callers = owner.op == "placeholder" and self.signature.in_memory_order
        require(
            owner in self.constants or (fills_storage(like(owner)) and not is_callers),
            f"{operator_name(node)} on a storage whose layout only a call shows",
        )
        return views

    def _leave_to_pytorch(self, node: fx.Node, reason: str) -> None:
        self.unflattened.pop(node, None)
        if not self._follows_from_sizes(node):
            self._theirs.add(node)
        writes = self._external(node, reason).writes
        if has_parts(node):
            self._parts[node] = writes
        else:
            self._arrives(node, writes[0])

    def _external(self, node: fx.Node, reason: str) -> Step:
        views, dims = self._views_for(node), len(self.dims)
        operands = (x for each in (*views, node) for x in each.all_input_nodes if x not in views)
        sources = [source for source in operands if source not in self.constants]
        for source in sources:
            if source not in self._arrived and source not in self._left:
                self._left[source] = self._leaves(source)
        value, types, writes = like(node), dict[str, Tensor | None](), []
        several = has_parts(node)
        for n, part in enumerate(value if several else [value]):
            name, order = (
                f"%{node.name}" + f".{n}" * several,
                order_of(part) if is_plain(part) else None,
            )
            types[name] = (
                None
                if order is None
                else self._type(part, order, f"{node.name}_{n}" if n else node.name)
            )
            writes.append(Boundary(name, order, part))
        reads = {source: self._arrived.get(source) or self._left[source] for source in sources}
        step = Step(node, views, reads, writes, types)
        finds_sizes = len(self.dims) > dims or node in self._measuring
        # It runs even if nothing reads it: for its effects, or to tell the sizes that it finds.
        is_needed = value is None or node.is_impure() or finds_sizes or has_effects(node)
        external, inputs = (
            External(_label(node), reason, is_needed),
            [x.name for x in reads.values()],
        )
        origin = (Source(external.label, original=step),)
        self.nodes.append(Node(external, tuple(inputs), tuple(types), node.name, origin))
        return step

    def _keep(self, site: Site, source: Source | None = None) -> None:
        self.nodes += site.nodes(source)
        self.data |= site.constants


def _attributes(graph: fx.Graph, module: fx.GraphModule) -> dict[fx.Node, Any]:
    nodes = graph.find_nodes(op="get_attr")
    return {node: operator.attrgetter(str(node.target))(module) for node in nodes}


def _as_usual(site: Site, boundary: Boundary) -> str:
    """A value that has come from PyTorch, with its axes in the usual order."""
    name, order = boundary.name, boundary.order or ()
    return name if is_usual(order) else site.emit(Transpose(inverse_of(order)), name)


def _label(node: fx.Node) -> str:
    return str(qualified_name(node.target)).removeprefix("torch.ops.")  # type: ignore[arg-type]


def has_parts(node: fx.Node) -> bool:
    return isinstance(like(node), tuple | list) and len(like(node)) > 0


def has_effects(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.with_effects

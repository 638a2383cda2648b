"""A model as a graph of operators. It is a value: a pass makes a new one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Var, as_extent, as_index
from tuner.graph.data import Data
from tuner.graph.external import ExternalStep
from tuner.graph.operators.base import Operator
from tuner.runtime.memory import Array
from tuner.serving.external import OtherRuntime, Runner


@dataclass(frozen=True, eq=False)
class Source:
    """One node as its front end read it, which another runtime can take if we cannot."""

    label: str  # Its operator, as its users know it
    inputs: tuple[str, ...] = ()
    original: Any = None


@dataclass(frozen=True, eq=False)
class Node:
    """Values go by name, and an operand or a result that is left out has an empty one.

    Several nodes may come from one source, and a node that a pass has merged from several.
    """

    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    name: str
    sources: tuple[Source, ...] = field(default=(), metadata={"saved": False})

    @property
    def needs(self) -> list[str]:
        """Its inputs, and what another runtime would read in its place."""
        return [x for x in (*self.inputs, *(x for each in self.sources for x in each.inputs)) if x]

    @property
    def regions(self) -> dict[str, Region]:
        """By their names among its operator's settings."""
        return {name: x for name, x in vars(self.operator).items() if isinstance(x, Region)}


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes inside another node. What they read from outside comes last in that one's inputs."""

    constants: Mapping[str, Data]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()

    @cached_property
    def captured(self) -> list[str]:
        own = {"", *self.inputs, *self.constants, *(x for node in self.nodes for x in node.outputs)}
        read = (*(name for node in self.nodes for name in node.inputs), *self.outputs)
        return [name for name in dict.fromkeys(read) if name not in own]

    def __repr__(self) -> str:
        return f"({', '.join(repr(node.operator) for node in self.nodes)})"


class If(Operator):
    """Where constants and the inputs' shapes decide its condition, only that branch is compiled."""

    then: Region
    otherwise: Region


class Loop(Operator):
    """Its operands are the most turns and a first condition, each optional, and carried values.

    The body takes the number of the turn, the condition and those values. It gives the next
    condition, the next values, and pieces. The results are the last values, and then the pieces of
    all turns, joined along their first axis.
    """

    body: Region

    @property
    def carried(self) -> int:
        return len(self.body.inputs) - 2


def with_regions(node: Node, regions: Mapping[str, Region]) -> Node:
    """With these in the place of its own, and with the inputs that they then need."""
    operator = replace(node.operator, **regions)  # type: ignore[type-var]
    count = len(operator.body.inputs) if isinstance(operator, Loop) else 1
    captured = dict.fromkeys(name for region in regions.values() for name in region.captured)
    return replace(node, operator=operator, inputs=(*node.inputs[:count], *captured))


def nodes_in(nodes: Sequence[Node]) -> Iterator[Node]:
    """These, and those in their regions."""
    for node in nodes:
        yield node
        for region in node.regions.values():
            yield from nodes_in(region.nodes)


def _replacing(nodes: Sequence[Node], replaced: Mapping[Node, Sequence[Node]]) -> tuple[Node, ...]:
    def changed(node: Node) -> Node:
        if replaced.keys().isdisjoint(nodes_in([node])):
            return node
        own = node.regions.items()
        return with_regions(
            node, {a: replace(b, nodes=_replacing(b.nodes, replaced)) for a, b in own}
        )

    each = (replaced[node] if node in replaced else [changed(node)] for node in nodes)
    return tuple(new for own in each for new in own)


class Refused(Operator):
    """Stands for what a front end cannot express."""

    reason: str


class External(Operator):
    """Another runtime computes its source."""

    label: str
    reason: str
    is_needed: bool = False  # Even if nothing reads it


class Fallback(OtherRuntime, Protocol):
    def in_place_of(self, source: Source, reason: str) -> Region:
        """What stands for a source that cannot be compiled: an `External` node, at least."""

    def results(
        self, source: Source, operands: Mapping[str, Data | None]
    ) -> Mapping[str, Tensor | None]:
        """What that node gives, by name. None is a value whose type is unknown."""

    def runner(
        self, steps: Sequence[ExternalStep], constants: Mapping[str, Array], results: Sequence[str]
    ) -> Runner:
        """A function from what the steps read, other than `constants`, to the named results."""


@dataclass(frozen=True, eq=False)
class Graph:
    """`inputs` are as they were declared. `outputs` has the value for each name that callers use.

    `dtypes` has the types of constants that are held in wider ones. `precision`, `skip_padding`,
    `max_error` and `fixed` are the user's wishes. `settled` has the dimensions that another size
    has replaced. If it `is_straight`, data may decide neither a size nor which nodes run.
    `initial` has the bytes, as text, of the state that a session does not start from zeros.
    """

    name: str
    inputs: Mapping[str, Tensor]
    constants: Mapping[str, Data]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    dtypes: Mapping[str, str] = field(default_factory=dict)
    precision: str | None = None
    skip_padding: bool = False
    max_error: float | None = None
    fixed: Mapping[str, int] = field(default_factory=dict)
    settled: Mapping[Var, Extent] = field(default_factory=dict)
    fallback: Fallback | None = None
    is_straight: bool = False
    initial: Mapping[str, str] = field(default_factory=dict)
    # What `define` has worked out for this graph and those that it was made from.
    memo: dict[object, Any] = field(default_factory=dict, repr=False)

    def size(self, extent: Extent) -> Extent:
        """In the dimensions that are left."""
        return as_extent(as_index(extent).substitute(self.settled))

    def replacing(self, replaced: Mapping[Node, Sequence[Node]], **constants: Data) -> Graph:
        """With other nodes in the place of some, in regions too, and with more constants."""
        nodes = _replacing(self.nodes, replaced)
        return replace(self, nodes=nodes, constants={**self.constants, **constants})

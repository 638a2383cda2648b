"""A model as a graph of operators. It is a value: a pass makes a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes inside another node. They may read whatever that one reads."""

    constants: Mapping[str, Data]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def __repr__(self) -> str:
        return f"({', '.join(repr(node.operator) for node in self.nodes)})"


class If(Operator):
    """Constants and sizes must decide its condition, as where exporters write one for `squeeze`."""

    then: Region
    otherwise: Region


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
    has replaced.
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
    # What `define` has worked out for this graph and those that it was made from.
    memo: dict[object, Any] = field(default_factory=dict, repr=False)

    def size(self, extent: Extent) -> Extent:
        """In the dimensions that are left."""
        return as_extent(as_index(extent).substitute(self.settled))

    def replacing(self, replaced: Mapping[Node, Sequence[Node]], **constants: Data) -> Graph:
        """With other nodes in the place of some, and with more constants."""
        nodes = tuple(new for node in self.nodes for new in replaced.get(node, [node]))
        return replace(self, nodes=nodes, constants={**self.constants, **constants})

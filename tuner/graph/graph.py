"""A model while it is built: its stages, and what they take for granted about sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Var, as_extent, as_index
from registry.workload.scalar.ranges import bounds
from registry.workload.tensor import define
from tuner.graph.data import Data, as_view, folded
from tuner.graph.errors import ModelError
from tuner.graph.external import ExternalStep, Runtime
from tuner.graph.sizes import Requirement, agree
from tuner.graph.tensors import Alias, alias, storage
from tuner.graph.view import View


@dataclass
class Graph:
    """A front end takes its inputs, adds what `ops` make of them, and names its outputs.

    Each output is stored by a stage of its own. `nodes` names the node that a stage comes from.
    `settled` has the dimensions that are known to be another size. `checks` are stages that run
    though nothing reads them, since they fail on data that the source would have refused.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    nodes: dict[Tensor, str] = field(default_factory=dict)
    settled: Mapping[Var, Extent] = field(default_factory=dict)
    steps: list[ExternalStep] = field(default_factory=list)
    runtime: Runtime | None = None  # That of the steps
    passed: dict[str, str] = field(default_factory=dict)  # Outputs that no tensor can describe
    checks: list[Tensor] = field(default_factory=list)

    def input(self, name: str) -> View:
        return View.of(self.inputs[name])

    def size(self, extent: Extent) -> Extent:
        """A size that the front end knew beforehand, in the dimensions that are left."""
        return as_extent(as_index(extent).substitute(self.settled))

    def external(
        self,
        name: str,
        what: tuple[str, str],
        reads: Mapping[str, Data | None],
        writes: Mapping[str, Tensor | None],
        node: object,
    ) -> dict[str, View | None]:
        """Add a step for `runtime`. `what` is its operator, and why that is not compiled."""
        given = {key: _stored(x) if isinstance(x, View) else x for key, x in reads.items()}
        made = {
            key: None if x is None else replace(x, shape=tuple(map(self.size, x.shape)))
            for key, x in writes.items()
        }
        self.steps.append(ExternalStep(name, *what, given, made, node))
        return {key: None if x is None else View.of(x) for key, x in made.items()}

    def assumptions(self, node: str) -> Assumptions:
        return Assumptions(node, self.requirements, self.checks)

    def add(self, node: str, result: Data) -> Data:
        """A node's result, folded if it is constant. Its new stages are known by this name."""
        result = folded(result)
        stack = [storage(result.base)] if isinstance(result, View) else []
        while stack:
            if (stage := stack.pop()).body is not None and stage not in self.nodes:
                self.nodes[stage] = node
                stack += map(storage, stage.producers)
        return result

    def output(self, name: str, result: Data) -> None:
        view = as_view(result)
        stage = source = storage(view.stored())
        is_result = any(source in step.writes.values() for step in self.steps)
        if (source.body is None and not is_result) or source in map(storage, self.outputs.values()):
            stage = define(source.shape, lambda *at: source[at], "copy")
        self.outputs[name] = Alias("", view.shape, view.dtype, of=stage)


def _stored(view: View) -> Tensor:
    return alias(view.stored(), view.shape)


@dataclass(frozen=True)
class Assumptions:
    """What one node takes for granted about sizes and data. Each call of the model checks it."""

    node: str
    requirements: list[Requirement]
    checks: list[Tensor] = field(default_factory=list)

    def at_most(self, small: Extent, large: Extent) -> None:
        least, most = bounds(large - small)
        if most < 0:
            raise ModelError(f"it needs {small} to be at most {large}")
        if least < 0:
            self.requirements.append(Requirement(small, large, self.node))

    def equal(self, a: Extent, b: Extent) -> None:
        self.at_most(a, b)
        self.at_most(b, a)

    def sized(self, x: View, axis: int, size: Extent) -> View:
        """`x` with the fixed size that a weight has, on an axis that the model leaves dynamic."""
        if isinstance(x.shape[axis], int) or not isinstance(size, int):
            return x
        if as_index(x.shape[axis]).var:
            agree(size, x.shape[axis], "the sizes of an axis")
        self.equal(size, x.shape[axis])
        return x.slice(axis, 0, size)

    def matched(self, operands: Sequence[Data], but: int | None = None) -> list[Data]:
        """The operands with one expression for each dynamic axis, counted from the last.

        A skip connection joins `h` and `h // 2 * 2`, which are equal only at some sizes.
        """
        sizes = [(a - x.ndim, n) for x in operands for a, n in enumerate(x.shape)]
        matched, wanted = [], {axis: as_index(n) for axis, n in sizes if type(n) is int and n != 1}
        for x in operands:
            for axis, size in enumerate(x.shape):
                if isinstance(size, int) or axis == but:
                    continue
                first = wanted.setdefault(axis - x.ndim, size)
                if not (first - size).is_const and not (first.var and size.var):
                    self.equal(first, size)
                    x = as_view(x).slice(axis, 0, as_extent(first))
            matched.append(x)
        return matched

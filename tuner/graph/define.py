"""Applies each operator's definition, which gives every value its type, layout and stages."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import NamedTuple

from registry.errors import ModelError, WorkloadError
from registry.workload import Tensor
from registry.workload.scalar.dtypes import SMALL_TYPES, is_half
from registry.workload.scalar.index import Extent, Var
from tuner.graph import assume, regions
from tuner.graph.assume import Assumptions, Scope
from tuner.graph.data import Data, as_view, dtype_of, folded, size_array
from tuner.graph.exact import known_values
from tuner.graph.graph import External, Graph, If, Loop, Node, Refused, Region, Source
from tuner.graph.operators.base import OperandError, Typed
from tuner.graph.operators.containers import OnContainers
from tuner.graph.operators.indexing import Concat
from tuner.graph.operators.movement import Identity
from tuner.graph.pointwise import cast
from tuner.graph.quantized import Held, Quantized, real, shape_of
from tuner.graph.rounding import rounding_of
from tuner.graph.sizes import dims_in
from tuner.graph.small_types import from_bytes
from tuner.graph.tensors import storage
from tuner.graph.values import (
    Parts,
    Values,
    as_declared,
    captured,
    from_parts,
    parts_of,
    resized,
    typed_in,
)
from tuner.graph.view import View
from tuner.serving.containers import PRESENT, SHAPES, containers_among

MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, AssertionError)


class Step(NamedTuple):
    """What came of one node, from these `operands`. `stages` are those that it added.

    If it is external, `reads` has its operands in the types that the other runtime expects.
    `visible` has the values that it could read, and `inner` the steps in its regions.
    """

    node: Node
    operands: Sequence[object]
    results: Values
    assumed: Assumptions
    stages: Sequence[Tensor]
    reads: Mapping[str, Data | None]
    problem: str | None
    visible: Values
    inner: Sequence[Step]


@dataclass
class Definition:
    """It is whole unless it has `problems`, or the work stopped at a `tie` or a `fault`.

    `problems` has the names of the nodes that have each. A `fault` is a malformed node, or a bug.
    """

    inputs: dict[str, Tensor]
    values: Values
    steps: list[Step] = field(default_factory=list)
    constants: dict[str, Data] = field(default_factory=dict)  # Those that external nodes added
    problems: dict[str, list[str]] = field(default_factory=dict)
    tie: tuple[Var, Extent] | None = None
    fault: ModelError | None = None
    scope: Scope = field(default_factory=Scope)

    @property
    def all_steps(self) -> list[Step]:
        """Those in regions too."""
        return list(_steps_in(self.steps))

    @property
    def controls(self) -> list[object]:
        return [control for step in self.steps for control in step.assumed.controls]

    @property
    def has_stopped(self) -> bool:
        return self.tie is not None or self.fault is not None


def _steps_in(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from (*_steps_in(step.inner), step)


def define(graph: Graph) -> Definition:
    """The steps that an earlier version of the graph starts with are not taken again."""
    walk = _Walk(graph)
    for node in graph.nodes:
        if walk.is_ours(node):
            walk.take(node)
    graph.memo["steps"] = walk.taken
    return walk.done


def new_stages(x: Data, known: MutableMapping[Tensor, str], name: str) -> list[Tensor]:
    """The stages behind `x` that are not yet `known`, where they then have this name."""
    stack, found = [storage(x.base)] if isinstance(x, View) else [], []
    while stack:
        if (stage := stack.pop()).body is not None and stage not in known:
            known[stage] = name
            found.append(stage)
            stack += map(storage, stage.producers)
    return found


class _Walk:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.rounding = graph, rounding_of(graph)
        self.handed_over: set[Source] = set()
        self.taken: dict[Node, Step] = {}
        self._earlier: Mapping[Node, Step] = graph.memo.get("steps", {})
        self._stages: dict[Tensor, str] = {}
        views = {name: self._input(name, x) for name, x in graph.inputs.items()}
        given = {name: self._constant(name, x) for name, x in graph.constants.items()}
        values = {name: Typed(x, graph.dtypes.get(name, dtype_of(x))) for name, x in given.items()}
        values |= {name: Typed(from_bytes(x), x.dtype) for name, x in views.items()}
        for name in containers_among(views):
            parts = ((x, views[name + x]) for x in (SHAPES, PRESENT) if name + x in views)
            values[name] = values[name]._replace(parts=tuple(parts))
        self.done = Definition({name: x.base for name, x in views.items()}, dict(values))
        early = dims_in(n for x in graph.inputs.values() for n in x.shape)
        scope = Scope(None if graph.is_straight else frozenset(early))
        self.done.scope = graph.memo.setdefault(("scope", scope.early), scope)

    def take(self, node: Node) -> None:
        done, fallback = self.done, self.graph.fallback
        if done.has_stopped:
            return
        missing = any(name and name not in done.values for name in node.inputs)
        if missing and done.problems and not isinstance(node.operator, Refused):
            return  # What it reads could not be defined, and that is reported already.
        step = self._reused(node) or self._step(node, done.values, done.scope)
        if done.fault:
            return
        self.taken[node] = step
        if step.assumed.tie:
            done.tie = step.assumed.tie
        elif step.problem is None:
            done.steps.append(step)
            done.values.update(step.results)
            done.scope = step.assumed.scope
        elif fallback and node.sources and not missing and not isinstance(node.operator, External):
            self._hand_over(node.sources, step.problem)
        else:
            label = f"{node.sources[0].label}: " if node.sources else ""
            done.problems.setdefault(label + step.problem, []).append(node.name)

    def _hand_over(self, sources: Sequence[Source], reason: str) -> None:
        """The other runtime takes each of these whole, in place of all that we made of it."""
        fallback, memo = self.graph.fallback, self.graph.memo
        assert fallback is not None
        new = [source for source in sources if source not in self.handed_over]
        self.handed_over.update(new)
        self.done.steps = [
            x for x in self.done.steps if {*new}.isdisjoint(x.node.sources) or self.is_ours(x.node)
        ]
        for source in new:
            if (source, reason) not in memo:
                memo[source, reason] = fallback.in_place_of(source, reason)
            for name, x in memo[source, reason].constants.items():
                if name not in self.done.values:
                    self.done.constants[name] = x
                    self.done.values[name] = Typed(self._constant(name, x), dtype_of(x))
            for node in memo[source, reason].nodes:
                self.take(node)

    def is_ours(self, node: Node) -> bool:
        return not node.sources or not self.handed_over.issuperset(node.sources)

    def _reused(self, node: Node) -> Step | None:
        """Only up to the first change, since a layout follows the newest of the operands."""
        step, operands = (
            self._earlier.get(node),
            self._operands(node, self.done.values, self.done.scope),
        )
        if step and not step.assumed.tie and all(map(is_, step.operands, operands)):
            sizes = (n for x in step.results.values() if x for n in shape_of(x.held))
            if not self.graph.settled or dims_in(sizes).isdisjoint(map(str, self.graph.settled)):
                self._stages |= {
                    x: each.node.name for each in _steps_in([step]) for x in each.stages
                }
                return step
        self._earlier = {}
        return None

    def _operands(self, node: Node, values: Values, scope: Scope) -> list[object]:
        """All that its step depends on."""
        given = map(values.get, node.inputs)
        flags = (name in names for name in node.outputs for names in self.rounding)
        return [*(x and x.held for x in given), *flags, scope]

    def _step(self, node: Node, values: Values, scope: Scope) -> Step:
        """Where late sizes meet, it is taken again with operands that have just one of them."""
        operands, equal = self._operands(node, values, scope), list[tuple[Extent, Extent]]()
        while True:
            step = self._attempt(node, values, scope, equal)._replace(operands=operands)
            if (pair := step.assumed.mismatch) is None or step.assumed.tie:
                return step
            given = ((name, values[name]) for name in node.inputs if name)
            changed: Values = {name: new for name, x in given if x and (new := resized(x, *pair))}
            if not changed:
                return step._replace(problem=f"the sizes {pair[0]} and {pair[1]} may differ")
            values, equal = ChainMap(changed, values), [*equal, pair]

    def _attempt(
        self, node: Node, values: Values, scope: Scope, equal: Sequence[tuple[Extent, Extent]]
    ) -> Step:
        results: Values = {}
        reads: dict[str, Data | None] = {}
        problem, inner = None, dict[Region, list[Step]]()
        with assume.recording(node.name, scope) as assumed:
            try:
                for a, b in equal:
                    assume.equal(a, b)
                if isinstance(node.operator, External):
                    reads, results = self._external(node)
                else:
                    results = self._results(node, values, inner)
            except (ModelError, WorkloadError) as error:
                problem = _in_sources_terms(node, error)
            except MALFORMED as error:
                # With either, the operator went on with sizes that differ.
                if not (assumed.tie or assumed.mismatch):
                    label = node.sources[0].label if node.sources else node.operator
                    self.done.fault = malformed(node.name, label, error)
        made = [*(x.held for x in results.values() if x), *reads.values()]
        parts = [x.values if isinstance(x, Quantized) else x for x in made if x is not None]
        parts += (x for value in results.values() if value for _, x in value.parts)
        parts += (View.of(x) for control in assumed.controls for x in regions.read_by(control))
        stages = [stage for x in parts for stage in new_stages(x, self._stages, node.name)]
        steps = [step for each in inner.values() for step in each]
        return Step(node, (), results, assumed, stages, reads, problem, values, steps)

    def _results(self, node: Node, values: Values, inner: dict[Region, list[Step]]) -> Values:
        """`inner` gains the steps in its regions."""
        operator = node.operator
        if isinstance(operator, Refused):
            raise ModelError(operator.reason)
        for name in filter(None, node.inputs):
            if name not in values:
                raise ModelError(f"no earlier node computes its input {name!r}")
            if values[name] is None:
                raise ModelError("it reads a value whose type is unknown or not supported")
        operands = [values[name] if name else None for name in node.inputs]
        leaving = set(node.outputs).intersection(self.graph.outputs.values())
        if isinstance(operator, If | Loop):
            found = zip(node.outputs, self._controlled(node, operator, values, inner), strict=False)
            return {a: regions.surely_set(x) if a in leaving else x for a, x in found if a}
        if leaving or not isinstance(operator, Identity):
            operands = [x and regions.surely_set(x) for x in operands]
        if isinstance(operator, OnContainers):
            return {node.outputs[0]: operator.whole(operands)}
        if isinstance(operator, Identity) and operands and operands[0] and operands[0].parts:
            return {node.outputs[0]: operands[0]}
        if any(x and SHAPES in dict(x.parts) for x in operands):
            raise ModelError("it needs a tensor in place of a sequence")
        if isinstance(operator, Concat) and node.outputs[0] in self.rounding.exposed:
            operator = replace(operator, stays_narrow=True)
        is_rounded = operator.quantises or any(x and x.is_rounded for x in operands)
        named = enumerate(zip(node.outputs, operator.apply(operands), strict=False))
        typed = ((name, x, operator.result_type(n, operands)) for n, (name, x) in named if name)
        return {each[0]: self._typed(*each, is_rounded, operator.folds) for each in typed}

    def _typed(self, name: str, x: Held, dtype: str | None, is_rounded: bool, folds: bool) -> Typed:
        held = "float32" if isinstance(x, Quantized) else dtype_of(x)
        dtype, is_rounded = dtype or held, is_rounded or isinstance(x, Quantized)
        stays_wide = held == "float32" and is_half(dtype) and name not in self.rounding.shared
        if held != dtype and not stays_wide and dtype not in SMALL_TYPES:
            x = cast(real(x), dtype)
        if isinstance(x, Quantized):
            return Typed(x._replace(values=as_view(folded(x.values))), dtype, is_rounded)
        return Typed(folded(x) if folds else x, dtype, is_rounded)

    def _controlled(
        self, node: Node, operator: If | Loop, values: Values, inner: dict[Region, list[Step]]
    ) -> list[Typed]:
        is_loop = isinstance(operator, Loop)

        def enter(region: Region, given: Sequence[Parts]) -> list[Parts]:
            own: Values = {name: captured(typed_in(values, name)) for name in region.captured}
            own.update(zip(region.inputs, map(from_parts, given), strict=True))
            found = self._inside(region, own, inner)
            return [parts_of(regions.surely_set(x) if is_loop else x) for x in found]

        def operand(position: int) -> Data:
            return as_declared(typed_in(values, node.inputs[position]))

        if isinstance(operator, Loop):
            trips, starts = (operand(n) if node.inputs[n] else None for n in (0, 1))
            carried = (typed_in(values, x) for x in node.inputs[2:][: operator.carried])
            initial = [parts_of(regions.surely_set(x)) for x in carried]
            return list(map(from_parts, regions.loop(operator, trips, starts, initial, enter)))
        if (known := known_values(operand(0))) is None or known.dtype == object:
            # Another runtime can take branches whose ranks differ, even if that shows.
            found = regions.branches(operator, operand(0), enter, self.graph.fallback is None)
            return list(map(from_parts, found))
        return self._inside(operator.then if known.item() else operator.otherwise, values, inner)

    def _inside(
        self, region: Region, outside: Values, inner: dict[Region, list[Step]]
    ) -> list[Typed]:
        """Its outputs. What its nodes assume is added to the current assumptions."""
        dtypes, constants = self.graph.dtypes, region.constants.items()
        own: Values = {name: Typed(x, dtypes.get(name, dtype_of(x))) for name, x in constants}
        values, assumed, inner[region] = ChainMap(own, outside), assume.current(), []
        for node in region.nodes:
            step = self._step(node, values, assumed.scope)
            assumed.add(step.assumed)
            if step.problem or assumed.tie or self.done.fault:
                label = node.sources[0].label if node.sources else node.operator
                raise ModelError(f"inside it, {label}: {step.problem}")
            inner[region].append(step)
            values.update(step.results)
        return [typed_in(values, name) for name in region.outputs]

    def _external(self, node: Node) -> tuple[dict[str, Data | None], Values]:
        assert self.graph.fallback is not None
        given = ((name, self.done.values[name]) for name in node.inputs if name)
        reads = {name: x and as_declared(x) for name, x in given}
        for name in (name for name in reads if (own := self.done.values[name]) and own.parts):
            raise ModelError(f"handing over the sequence or optional {name!r} is not supported")
        for name in (a for a, x in reads.items() if x is not None and dtype_of(x) in SMALL_TYPES):
            raise ModelError(f"handing over {name!r}, which has so few bits, is not supported")
        results: Values = {}
        for name, x in self.graph.fallback.results(node.sources[0], reads).items():
            results[name] = None if x is None else Typed(View.of(self._sized(x)), x.dtype)
        return reads, results

    def _sized(self, x: Tensor) -> Tensor:
        return replace(x, shape=tuple(map(self.graph.size, x.shape)))

    def _input(self, name: str, declared: Tensor) -> View:
        x = self._sized(declared)
        view: View = self.graph.memo.setdefault(("input", name, x.shape), View.of(x))
        return view

    def _constant(self, name: str, x: Data) -> Data:
        if isinstance(x, View) or x.dtype != object or not self.graph.settled:
            return x
        sizes = tuple(map(self.graph.size, x.flat))
        found: Data = self.graph.memo.setdefault(("sizes", name, sizes), size_array(sizes, x.shape))
        return x if sizes == tuple(x.flat) else found


def _in_sources_terms(node: Node, error: Exception) -> str:
    if isinstance(error, OperandError) and node.sources:
        name, given = node.inputs[error.position], node.sources[0].inputs
        return f"input {given.index(name) if name in given else error.position} {error.complaint}"
    return str(error)


def malformed(name: str, label: object, error: Exception) -> ModelError:
    """A malformed node fails in the arithmetic on its settings and shapes, and so does a bug.
    Neither is a reason to hand it to another runtime."""
    fault = ModelError(
        f"converting its node {name!r} ({label}) raised {error!r}. Unless that node is malformed, "
        "this is a bug in tunebook: please report it"
    )
    fault.__cause__ = error
    return fault

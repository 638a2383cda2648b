"""The whole state of a schedule, and the loop nests and boxes that follow from it.

Its `Flow` says what each stage computes, and each stage's `Loops` how its loops derive from its
axes. Extents, boxes and guards are derived and never stored, so nothing in a trace depends on a
size but its split factors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from registry.schedule.box import Box, corners, cover
from registry.schedule.flow import Definition, Flow
from registry.schedule.loops import Fuse, Loops, Split, ravel, unravel
from registry.workload.scalar.expr import Expr, loads
from registry.workload.scalar.index import Atom, Extent, Index, Kind, Var, product
from registry.workload.scalar.ranges import bounds, lowest, simplify


@dataclass(frozen=True, eq=False)
class Nest:
    """A stage's loops as variables, outermost first.

    `axes` gives each axis of the definition in those variables and the enclosing ones. An element
    is written where all `guards` are at least 0, and a term is reduced where `term_guards` are.
    """

    loops: dict[str, Var]
    axes: dict[Var, Index]
    guards: tuple[Index, ...]
    term_guards: tuple[Index, ...]


class Plan:
    """Immutable: a step makes a new plan, so a refused step changes nothing."""

    def __init__(
        self, flow: Flow, loops: dict[str, Loops], placed_in: dict[str, frozenset[str]]
    ) -> None:
        self.flow = flow
        self.loops = loops
        self.placed_in = placed_in  # By a stage's key, the stages that are computed at its loops.
        self._boxes: dict[str, Box] = {}
        self._nests: dict[str, Nest] = {}
        self._extents: dict[str, dict[str, Extent]] = {}

    @staticmethod
    def of(flow: Flow) -> Plan:
        return Plan(flow, {key: Loops.of(stage) for key, stage in flow.stages.items()}, {})

    def with_loops(self, key: str, loops: Loops) -> Plan:
        old, placed_in = self.loops[key], self.placed_in
        if loops.attach != old.attach:
            placed_in = placed_in.copy()
            if old.attach:
                placed_in[old.attach[0]] -= {key}
            if loops.attach:
                placed_in[loops.attach[0]] = placed_in.get(loops.attach[0], frozenset()) | {key}
        plan = Plan(self.flow, {**self.loops, key: loops}, placed_in)
        plan._boxes, plan._nests = self._boxes.copy(), self._nests.copy()
        plan._extents = self._extents.copy()
        if (loops.relations, loops.order, loops.attach) == (old.relations, old.order, old.attach):
            return plan
        # Boxes flow from consumers to the producers that are placed in them.
        positions = self.flow.positions
        near = (
            *self.launch_of(key)[1:],
            *(plan.launch_of(key)[1:] if placed_in is not self.placed_in else ()),
        )
        placed = {k for k in near if positions[k] < positions[key]}
        for stale in placed | {key}:
            plan._nests.pop(stale, None)
            plan._extents.pop(stale, None)
            if stale != key or loops.attach != old.attach:
                plan._boxes.pop(stale, None)
        return plan

    def with_flow(self, flow: Flow, renewed: Iterable[Definition] = ()) -> Plan:
        """The `renewed` stages are new or have new axes, and start with their plain loops."""
        return Plan(flow, self.loops | {s.key: Loops.of(s) for s in renewed}, self.placed_in)

    def attached(self, key: str, loop: str) -> list[Definition]:
        """The stages computed at this loop, in running order."""
        here = (k for k in self.placed_in.get(key, ()) if self.loops[k].attach == (key, loop))
        return [self.flow.stages[k] for k in sorted(here, key=self.flow.positions.__getitem__)]

    def launch_of(self, key: str) -> list[str]:
        """The outermost stage around this one, then all that are placed in that, at any depth."""
        found = [key, *(host for host, _ in self.hosts(key))][-1:]
        for host in found:
            found += self.placed_in.get(host, ())
        found[1:] = sorted(found[1:], key=self.flow.positions.__getitem__)
        return found

    def hosts(self, key: str) -> Iterator[tuple[str, str]]:
        """The stage and loop that this stage is computed at, then that stage's, and so on."""
        while (attach := self.loops[key].attach) is not None:
            yield attach
            key = attach[0]

    def enclosing(self, key: str) -> list[Var]:
        """The loops of other stages around this one, outermost first."""
        found: list[Var] = []
        for host, loop in self.hosts(key):
            found[:0] = list(self.nest(host).loops.values())[: self.loops[host].depth(loop)]
        return found

    def packs_ahead(self, key: str, slot: int) -> bool:
        """Whether an operand is packed once for all the steps of a scan, though its stage may be
        computed in parts. The copy then spans the loops around that stage too."""
        stage, flow = self.flow.stages[key], self.flow
        if self.loops[key].packs[slot] is not None or not flow.scan_around(stage.writes):
            return False
        operand = stage.operands[slot]
        sources = (flow.producers.get(read.source) for read in loads(flow.expand(operand)))
        return not flow.scan_around(operand) and not any(
            x and self.loops[x.key].attach for x in sources
        )

    def extents(self, key: str) -> dict[str, Extent]:
        if key not in self._extents:
            reduced = self.flow.stages[key].tensor.extents[len(self.box(key).shape) :]
            self._extents[key] = self.loops[key].extents([*self.box(key).shape, *reduced])
        return self._extents[key]

    def box(self, key: str) -> Box:
        """The part of its spatial axes that a stage computes each time it runs."""
        if key not in self._boxes:
            stage = self.flow.stages[key]
            if self.loops[key].attach is None:
                self._boxes[key] = Box.whole(stage.tensor.shape)
            else:
                outer = set(self.enclosing(key))
                self._boxes[key] = cover(stage.tensor.shape, list(self._needs(stage)), outer)
        return self._boxes[key]

    def _needs(self, stage: Definition) -> Iterator[list[Expr]]:
        hosts = dict(self.hosts(stage.key))
        for consumer in self.flow.consumers(stage):
            axes = self._span(consumer, hosts.get(consumer.key))
            reads = tuple(read for read in self.flow.reads(consumer) if read.source is stage.writes)
            for indices in corners(reads):
                yield [simplify(i.substitute(axes)) if isinstance(i, Index) else i for i in indices]

    def _span(self, stage: Definition, at: str | None) -> dict[Var, Index]:
        """A stage's axes during one iteration of its loop `at`, or during its whole run.

        A loop that is split wholly inside `at` counts as unsplit, since guards cut off what
        the split overshoots. So a box does not change when its consumer is tiled.
        """
        loops = self.loops[stage.key]
        inner = set(loops.order[loops.depth(at) :])
        relations = []
        for relation in reversed(loops.relations):
            if isinstance(relation, Fuse) and relation.child in inner:
                inner.update(relation.parents)
            elif isinstance(relation, Split) and inner.issuperset(relation.children):
                inner.add(relation.parent)
            else:
                relations.append(relation)
        extents = self.extents(stage.key)
        values = {
            loop: _variable(f"{stage.root} span", *loops.labels[loop], extents[loop]).index
            for loop in inner
        }
        if at is not None:
            outer = list(self.nest(stage.key).loops.items())[: loops.depth(at)]
            values.update((loop, var.index) for loop, var in outer)
        _undo(relations, extents, values)
        return self._axes(stage, values)

    def _axes(self, stage: Definition, values: Mapping[str, Index]) -> dict[Var, Index]:
        handles = self.loops[stage.key].axes
        axes = {a: simplify(values[x]) for a, x in zip(stage.axes, handles, strict=True)}
        for axis, start in zip(stage.tensor.axes, self.box(stage.key).origin, strict=True):
            if start.terms or start.const:
                axes[axis] += start
        return axes

    def nest(self, key: str) -> Nest:
        if key not in self._nests:
            self._nests[key] = self._build_nest(self.flow.stages[key], self.loops[key])
        return self._nests[key]

    def _build_nest(self, stage: Definition, loops: Loops) -> Nest:
        extents = self.extents(stage.key)
        leaves = {x: _variable(stage.root, *loops.labels[x], extents[x]) for x in loops.order}
        values = {loop: var.index for loop, var in leaves.items()}
        _undo(reversed(loops.relations), extents, values)
        axes = self._axes(stage, values)

        guards: list[Index] = []
        term_guards: list[Index] = []
        # A guard is judged by the extents that it was made for. Later splits overshoot those,
        # but have guards of their own.
        for relation in reversed(loops.relations):
            if isinstance(relation, Split):
                if product(extents[x] for x in relation.children) == extents[relation.parent]:
                    continue
                kept = term_guards if loops.reduces(relation.parent) else guards
                kept.append(extents[relation.parent] - 1 - values[relation.parent])
        sides = zip(stage.tensor.axes, *self.box(stage.key), stage.tensor.shape, strict=True)
        for axis, start, length, size in sides:
            if start.terms or start.const:
                edges = (axes[axis], start), (size - 1 - axes[axis], size - length - start)
                guards += [guard for guard, room in edges if bounds(room)[0] < 0]
        guards += [guard.substitute(axes) for guard in stage.guards]
        term_guards += [guard.substitute(axes) for guard in stage.term_guards + stage.zero_guards]
        return Nest(leaves, axes, undecided(guards), undecided(term_guards))


@functools.lru_cache(maxsize=4096)
def _variable(owner: str, name: str, kind: Kind, extent: Extent) -> Var:
    """Candidates share most of their loops. With the same variables, they share their algebra."""
    return Var(name, extent, kind)


def _undo(
    relations: Iterable[Split | Fuse], extents: Mapping[str, Extent], values: dict[str, Index]
) -> None:
    """Add to `values` the loops that these relations, latest first, started from."""
    for relation in relations:
        if isinstance(relation, Fuse):
            parts = unravel(values[relation.child], [extents[x] for x in relation.parents])
            values.update(zip(relation.parents, parts, strict=True))
        else:
            values[relation.parent] = ravel((values[x], extents[x]) for x in relation.children)


def undecided(guards: Iterable[Index]) -> tuple[Index, ...]:
    """The guards that the extents of their variables do not already keep at 0 or above."""
    open_ = (guard for guard in map(simplify, guards) if lowest(guard) < 0)
    return tuple(dict.fromkeys(map(_undivided, open_)))


def _undivided(guard: Index) -> Index:
    """h - i // w  ->  (h + 1) w - 1 - i, where loops were joined and `w` is a dynamic extent.

    A tile along `i` can then be tested as a whole, and needs no mask for each of its rows.
    """
    for term, count in guard.terms.items():
        if isinstance(term, Atom) and term.op == "div" and count == -1:
            position, width = term.args
            is_size = {var.kind for var in width.vars} == {"dim"} and lowest(width) >= 0
            if is_size and lowest(position) >= 0 and any(x.kind != "dim" for x in position.vars):
                return (guard + Index({term: 1}) + 1) * width - 1 - position
    return guard

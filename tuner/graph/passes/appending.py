"""Lets a loop append to a value, where it would copy all of that at each turn."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tuner.graph.builder import Builder
from tuner.graph.data import Data
from tuner.graph.graph import Graph, Loop, Node, with_regions
from tuner.graph.operators.containers import JoinSequences, SequenceInsert, SequenceOf
from tuner.graph.operators.indexing import Concat
from tuner.graph.operators.movement import Slice


def append_in_loops(graph: Graph) -> Graph:
    """loop(y = first): y = concat(y, x)  ->  concat(first, loop: x is a piece)

    That is how exporters collect results, and it takes time in the square of their number.
    """
    replaced, constants = {}, dict[str, Data]()
    for loop in (x for x in graph.nodes if isinstance(x.operator, Loop)):
        assert isinstance(loop.operator, Loop)
        before, after, node = list[Node](), list[Node](), loop
        for n in reversed(range(loop.operator.carried)):
            if join := _only_appending(node, n):
                made = Builder(loop.name, f"{loop.outputs[n] or join.outputs[0]}\0appended")
                node = _with_piece(node, n, join, made)
                *first, joined = made.nodes()
                before, after = before + first, [*after, joined]
                constants |= made.constants
        replaced[loop] = [*before, node, *after]
    return graph.replacing(replaced, **constants)


def _only_appending(node: Node, n: int) -> Node | None:
    """The join that is all that becomes of the carried value."""
    assert isinstance(node.operator, Loop)
    body = node.operator.body
    taken, given = body.inputs[2 + n], body.outputs[1 + n]
    reads = [*body.outputs, *(name for x in body.nodes for name in x.inputs)]
    join = next((x for x in body.nodes if x.outputs == (given,)), None)
    if not join or join.inputs[:1] != (taken,) or not node.outputs[n]:
        return None
    inserts = isinstance(join.operator, SequenceInsert) and len(join.inputs) == 2
    is_alone = reads.count(taken) == reads.count(given) == 1
    return join if is_alone and (inserts or join.operator == Concat(0)) else None


def _with_piece(node: Node, n: int, join: Node, made: Builder) -> Node:
    assert isinstance(node.operator, Loop)
    body, first, pieces = node.operator.body, node.inputs[2 + n], f"{made.prefix}\0pieces"
    if isinstance(join.operator, SequenceInsert):
        piece = replace(join, operator=SequenceOf(), inputs=join.inputs[1:])
        made.emit_as(node.outputs[n], JoinSequences(), first, pieces)
    else:  # Joined to none of the first value's rows, a piece gets their other sizes.
        zero = made.constant(np.zeros(1, np.int64))
        piece = replace(join, inputs=(made.emit(Slice(), first, zero, zero), *join.inputs[1:]))
        made.emit_as(node.outputs[n], Concat(0), first, pieces)

    def without(names: tuple[str, ...], position: int) -> tuple[str, ...]:
        return names[:position] + names[position + 1 :]

    body = replace(
        body,
        nodes=tuple(piece if x is join else x for x in body.nodes),
        inputs=without(body.inputs, 2 + n),
        outputs=(*without(body.outputs, 1 + n), *join.outputs),
    )
    inputs, outputs = without(node.inputs, 2 + n), (*without(node.outputs, n), pieces)
    return with_regions(replace(node, inputs=inputs, outputs=outputs), {"body": body})

"""Branches and loops. Their graphs come as regions, and a `Scan` becomes a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.builder import Builder
from tuner.graph.graph import If, Loop, Region
from tuner.graph.operators import checks, elementwise, indexing, movement


def _region(call: Call, name: str) -> Region:
    """The node's inputs end with what its graphs read from outside."""
    if not isinstance(region := call.attribute(name), Region):
        raise ModelError(f"its attribute {name!r} must be a graph")
    call.ignore(*range(len(call.node.message.input), len(call.node.inputs)))
    return region


def own_inputs(call: Call) -> list[str]:
    return [call.optional(n) for n in range(len(call.node.message.input))]


def _if(call: Call) -> list[str]:
    then, otherwise = _region(call, "then_branch"), _region(call, "else_branch")
    if len(then.outputs) != len(otherwise.outputs) or then.inputs or otherwise.inputs:
        raise ModelError("its branches must take no inputs, and give as many outputs as each other")
    captured = dict.fromkeys((*then.captured, *otherwise.captured))
    return call.emit_several(len(then.outputs), If(then, otherwise), call.input(0), *captured)


def _loop(call: Call) -> list[str]:
    body, given = _region(call, "body"), own_inputs(call)
    given += [""] * (2 - len(given))
    if len(body.inputs) != len(given) or len(body.outputs) < len(given) - 1:
        raise ModelError(
            f"its body must take {len(given)} inputs, and give {len(given) - 1} or more"
        )
    made, count = Builder(call.name, f"{call.prefix}\0rows"), len(given) - 1
    rows = [_as_row(made, x) for x in body.outputs[count:]]
    body = replace(around(Builder("", ""), body, made), outputs=(*body.outputs[:count], *rows))
    return emit_loop(call, body, given)


def emit_loop(made: Builder, body: Region, given: Sequence[str]) -> list[str]:
    """Operands that are left out keep their places, even at the end."""
    results = [f"{made.prefix}\0loop.{n}" for n in range(len(body.outputs) - 1)]
    made.emit_all(results, Loop(body), *given, *body.captured)
    return results


def around(before: Builder, body: Region, after: Builder) -> Region:
    """With more nodes on either side of its own."""
    constants = {**before.constants, **body.constants, **after.constants}
    return replace(body, constants=constants, nodes=(*before.nodes(), *body.nodes, *after.nodes()))


def _as_row(made: Builder, x: str) -> str:
    return made.emit(movement.Unsqueeze(), x, made.constant(np.zeros(1, np.int64)))


def _scan(call: Call) -> list[str]:
    body, given, count = _region(call, "body"), own_inputs(call), call.attribute("num_scan_inputs")
    if call.opset < 9:
        return _batched_scan(call, body, given, count)
    states = len(given) - count

    def sides(kind: str, count: int) -> list[tuple[int, int]]:
        each = (call.attribute(f"scan_{kind}_{x}", [0] * count) for x in ("axes", "directions"))
        return list(zip(*each, strict=True))

    taken, made = sides("input", count), sides("output", len(body.outputs) - states)
    return _scanning(call, body, given, taken, made)


def _batched_scan(call: Call, body: Region, given: Sequence[str], count: int) -> list[str]:
    """Before opset 9, every operand has a batch in front, which an outer scan goes through."""
    if given[0]:
        raise ModelError("its input 0, the lengths of the sequences, is not supported")
    given, one = given[1:], Builder(call.name, f"{call.prefix}\0one")
    taken = [(0, back) for back in call.attribute("directions", [0] * count)]
    inputs = tuple(f"{one.prefix}\0in{n}" for n in range(len(given)))
    results = _scanning(
        one, body, inputs, taken, [(0, 0)] * (len(body.outputs) - len(given) + count)
    )
    each = Region(one.constants, tuple(one.nodes()), tuple(results), inputs)
    return _scanning(call, each, given, [(0, 0)] * len(given), [(0, 0)] * len(results))


def _scanning(
    made: Builder,
    body: Region,
    given: Sequence[str],
    taken: Sequence[tuple[int, int]],
    results: Sequence[tuple[int, int]],
) -> list[str]:
    """The last operands are `taken` one slice a turn, and the last `results` are made so. Each has
    its axis, and whether it goes backwards."""
    states = len(given) - len(taken)
    if not taken or states < 0 or len(body.inputs) != len(given):
        raise ModelError(
            f"its body must take its {len(given)} inputs, and it must scan one or more"
        )
    before, after = (Builder(made.name, f"{made.prefix}\0{side}") for side in ("in", "out"))
    turn, goes_on, lengths = f"{before.prefix}\0turn", f"{before.prefix}\0on", []
    for x, inner, (axis, back) in zip(given[states:], body.inputs[states:], taken, strict=True):
        shape, place = made.emit(movement.ShapeOf(), x), turn
        lengths.append(made.emit(indexing.Take(), shape, made.constant(np.array(axis))))
        for a, b in ((lengths[0], lengths[-1]), (lengths[-1], lengths[0])) if lengths[1:] else ():
            made.emit_several(0, checks.CheckSize(), made.emit(elementwise.Sub(), a, b))
        if back:
            last = before.emit(elementwise.Sub(), lengths[0], before.constant(np.array(1)))
            place = before.emit(elementwise.Sub(), last, turn)
        before.emit_as(inner, indexing.Take(axis), x, place)
    rows = [_as_row(after, x) for x in body.outputs[states:]]
    inputs, outputs = (
        (turn, goes_on, *body.inputs[:states]),
        (goes_on, *body.outputs[:states], *rows),
    )
    body = replace(around(before, body, after), inputs=inputs, outputs=outputs)
    found = emit_loop(made, body, [lengths[0], "", *given[:states]])
    for n, (axis, back) in enumerate(results, states):
        if back:
            ends = ([-1], [np.iinfo(np.int64).min], [0], [-1])
            found[n] = made.emit(
                movement.Slice(), found[n], *(made.constant(np.array(x)) for x in ends)
            )
        if axis:
            found[n] = made.emit(movement.MoveFirstAxis(to=axis), found[n])
    return found


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}

"""How a graph's arguments become a model's inputs, and that model's outputs the graph's results.

It is plain data, so that a graph from the cache is called as one that has just been translated is.
PyTorch takes the views that depend on the caller's storage first, and the results that must be
views last. A call's values are in one list: the arguments, those first views, the model's outputs,
and the last views.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import ForwardTokenAOTInput

from tuner.frontends.torch.importer import Imported
from tuner.frontends.torch.site import like
from tuner.frontends.torch.translate import Signature
from tuner.frontends.torch.values import Order, expression, is_dense, is_usual
from tuner.frontends.torch.views import computed_results, reads_storage, views_behind
from tuner.runtime.encoding import decoded, encoded
from tuner.serving.external import SIZE_OF

_CAT = torch.ops.aten.cat.default


@dataclass(frozen=True)
class Slot:
    """Stands for the value at this place in the list."""

    place: int


class Step(NamedTuple):
    function: Callable[..., Any]
    args: Any
    keywords: Mapping[str, Any]


class Input(NamedTuple):
    """If it `is_lent`, an array can stand for any tensor that has its address and layout. If it
    `is_fixed` too, PyTorch guards that layout. One that `is_dense` has no gaps."""

    name: str
    place: int
    order: Order
    is_lent: bool
    is_fixed: bool
    is_dense: bool


class Output(NamedTuple):
    """Without a `device` it is a number, and without an `order` it is passed on as it is."""

    name: str
    place: int
    order: Order | None
    device: str | None


class Join(NamedTuple):
    """The output `present` is a result as it is, and is the argument at `past` with more after it
    along `axis`. If it `is_fixed`, the graph is for one length of that."""

    past: int
    present: str
    axis: int
    is_fixed: bool


class Convention(NamedTuple):
    """`sizes` has the argument that each empty input tells. `written` has the new value of each
    argument that the graph writes to, and `dynamic` the axes of results whose sizes vary."""

    first: Sequence[Step]
    inputs: Sequence[Input]
    sizes: Mapping[str, int]
    outputs: Sequence[Output]
    last: Sequence[Step]
    results: Sequence[Any]
    written: Mapping[int, Slot]
    dynamic: Mapping[int, Sequence[int]]
    joins: Sequence[Join]


def signature_of(
    graph: fx.Graph, constants: Mapping[int, torch.Tensor], negative: Sequence[int]
) -> Signature:
    """`constants` has some of the graph's arguments by position. All others are inputs."""
    given = graph.find_nodes(op="placeholder")
    held = {given[n]: x for n, x in constants.items()}
    held |= dict.fromkeys(filter(_is_token, given), torch.empty(0))
    strided = filter(_views_callers_storage, graph.nodes)
    sizes = (n for node in given for n in getattr(like(node), "shape", ()))
    symbols = {symbol for n in sizes for symbol in expression(n).free_symbols}
    idle = {  # Such as the strides of arguments
        node
        for node in given
        if isinstance(like(node), torch.SymInt)
        and not node.users
        and expression(like(node)) not in symbols
    }
    inputs = {
        node.name: node for node in (*given, *strided) if node not in held and node not in idle
    }
    outputs = {f"output_{n}": x for n, x in enumerate(computed_results(graph))}
    return Signature(inputs, held, outputs, {}, True, frozenset(given[n] for n in negative))


def convention_of(
    graph: fx.Graph, signature: Signature, made: Imported, written: Sequence[int]
) -> Convention:
    """The graph's first results are new values for the arguments in `written`."""
    slots = {node: Slot(n) for n, node in enumerate(graph.find_nodes(op="placeholder"))}
    steps: list[Step] = []
    count = len(slots)

    def slot_of(node: fx.Node) -> Any:
        nonlocal count
        if node not in slots:
            operands = fx.map_arg((node.args, node.kwargs), slot_of)
            steps.append(Step(node.target, *operands))  # type: ignore[arg-type]
            slots[node], count = Slot(count), count + 1
        return slots[node]

    inputs = []
    for name, boundary in made.inputs.items():
        node, x = signature.inputs[name], boundary.like
        is_lent = node.op == "placeholder" and x.is_cpu and not x.is_neg()
        is_joined = any(user.target is _CAT for user in node.users)  # It may have gaps untraced.
        is_fixed = is_lent and not is_joined and _are_numbers(*x.shape, *x.stride())
        order = boundary.order or ()
        inputs.append(
            Input(name, slot_of(node).place, order, is_lent, is_fixed, is_dense(x, order))
        )
    told = (name for name in made.model.inputs if name.startswith(SIZE_OF))
    sizes = {name: slots[signature.inputs[name.removeprefix(SIZE_OF)]].place for name in told}
    first, outputs = len(steps), []
    for name, (_, axes, value) in made.outputs.items():
        device = str(value.device) if isinstance(value, torch.Tensor) else None
        outputs.append(Output(name, count, axes, device))
        slots[signature.outputs[name]], count = Slot(count), count + 1
    returned: Any = graph.output_node().args[0]
    results, kept = fx.map_arg(returned, slot_of), returned[len(written) :]
    views = slots.keys() - signature.outputs.values()
    viewed = {x for node in views for x in node.all_input_nodes}
    joins = [
        join
        for name, node in signature.outputs.items()
        if node in kept and node not in viewed and (join := _join(name, node, slots, made))
    ]
    return Convention(
        *(steps[:first], inputs, sizes, outputs, steps[first:], results[len(written) :]),
        dict(zip(written, results, strict=False)),
        {n: found for n, node in enumerate(kept) if (found := _dynamic_axes(like(node)))},
        joins,
    )


def to_data(convention: Convention) -> Any:
    """As JSON data. None if PyTorch does more in it than to take views."""

    def leaf(x: object) -> dict[str, Any] | None:
        if isinstance(x, torch._ops.OpOverload) and x.is_view and x.namespace == "aten":
            return {"class": "View", "name": x.overloadpacket.__name__, "form": x._overloadname}
        return {"class": "Part"} if x is operator.getitem else None

    with contextlib.suppress(TypeError):
        return encoded(convention, leaf)
    return None


def from_data(data: Any) -> Convention:
    classes: dict[str, Callable[..., Any]] = {
        **{each.__name__: each for each in (Convention, Input, Join, Output, Slot, Step)},
        "Part": lambda: operator.getitem,
        "View": lambda name, form: getattr(getattr(torch.ops.aten, name), form),
    }
    convention: Convention = decoded(data, classes)
    return convention


def _join(name: str, node: fx.Node, slots: Mapping[fx.Node, Slot], made: Imported) -> Join | None:
    """Not along the last axis, as tokens and masks are joined: their callers expect no gaps."""
    if node.target is not _CAT:
        return None
    operands: Any = (*node.args, 0)
    past, axis, rank = operands[0][0], operands[1], like(node).ndim
    given = made.inputs.get(past.name)
    if given is None or past.op != "placeholder" or not like(node).is_cpu:
        return None
    is_alike = (like(past).dtype, like(past).ndim) == (like(node).dtype, rank)
    if not is_alike or not all(is_usual(x.order or ()) for x in (given, made.outputs[name])):
        return None
    join = Join(slots[past].place, name, axis % rank, _are_numbers(like(past).shape[axis]))
    return None if join.axis == rank - 1 else join


def _are_numbers(*sizes: Any) -> bool:
    return all(type(size) is int for size in sizes)


def _dynamic_axes(value: Any) -> list[int]:
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    return [n for n, size in enumerate(shape) if not expression(size).is_Integer]


def _is_token(node: fx.Node) -> bool:
    """Such an argument only orders the operators that have effects. A call gives None for it."""
    return isinstance(node.meta.get("desc"), ForwardTokenAOTInput)


def _views_callers_storage(node: fx.Node) -> bool:
    is_scatter = node.target is torch.ops.aten.as_strided_scatter.default
    return reads_storage(node) and not is_scatter and views_behind(node)[0].op == "placeholder"

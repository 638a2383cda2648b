"""What `torch.export` took for granted about sizes, as checks at the start of its graph.

It lists most of that as guards. But it also takes every dynamic size to be at least 2 without
saying so, and a model must serve a batch of one. So what rests on that is found here.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true
from torch.utils._sympy.functions import FloorDiv, PythonMod

from registry.errors import ArgumentError, ModelError
from tuner.frontends.torch.site import arguments, like, operator_name
from tuner.frontends.torch.values import expression

_ANY = 2  # The least that PyTorch takes a dynamic size to be.
_MOST_IDLE = 3  # Showing that n questions change nothing takes 2 ** n - 1 traces.
_RELATIONS = {
    "__eq__": sympy.Eq,
    "__ne__": sympy.Ne,
    "__lt__": sympy.Lt,
    "__le__": sympy.Le,
    "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
}
_RESHAPES = ("expand", "repeat", "reshape", "slice", "view")
_EXTREMES = {"__sym_max__": sympy.Max, "__sym_min__": sympy.Min}
# PyTorch's functions through which a module's `max` and `min` come to those.
_PASSING = re.compile(r"sym_m(ax|in)|_tensor_min_max|<lambda>|\w*_torch_function\w*")


def traced(export: Callable[[], ExportedProgram]) -> tuple[ExportedProgram, list[Any]]:
    """The program, and the conditions on its sizes that hold only because those are at least 2.

    A question of the module's, such as `if length > 1`, is no condition if the other answer gives
    the same graph at the sizes at which it would be given.
    """
    with _questions() as asked:
        program = export()

    def is_same(reversed_: Collection[Any]) -> bool:
        # The module may fail in any way where it has never been.
        with contextlib.suppress(Exception), _questions(reversed_) as again:
            other = export()
            return again.keys() <= asked.keys() and all(
                _essence(other, sizes) == _essence(program, sizes) for sizes in _failing(reversed_)
            )
        return False

    idle: list[Any] = []
    for question in asked:
        others = (x for n in range(len(idle) + 1) for x in itertools.combinations(idle, n))
        if len(idle) < _MOST_IDLE and all(is_same((question, *each)) for each in others):
            idle.append(question)
    shortcuts = (x for node in program.graph.nodes for x in _shortcuts(node) if _fails_if_tiny(x))
    return program, [*(question for question in asked if question not in idle), *shortcuts]


def add_guards(program: ExportedProgram, conditions: Iterable[Any]) -> None:
    """The graph then checks these, PyTorch's guards, and the ranges of its dimensions."""
    graph = program.graph
    axes = [
        (node, axis, size)
        for node in graph.find_nodes(op="placeholder")
        for axis, size in enumerate(getattr(like(node), "shape", ()))
        if isinstance(size, torch.SymInt) and expression(size).free_symbols
    ]
    if not axes:
        return
    known = axes[0][2].node.shape_env
    conditions = [*conditions, *(_plain(known.replace(x.expr)) for x in known.guards)]
    for size, limits in program.range_constraints.items():
        conditions += [_plain(size) >= int(limits.lower)] if limits.lower > _ANY else []
        conditions += [_plain(size) <= int(limits.upper)] if limits.upper.is_Integer else []

    # Each symbol in terms of an axis, which may be a multiple of it, or longer by a constant.
    meanings: dict[Any, Any] = {}
    sizes: dict[Any, fx.Node] = {}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, axis, size in sorted(axes, key=lambda x: not expression(x[2]).is_Symbol):
            own, length = _plain(expression(size)), _symbol(f"{node.name}_{axis}")
            if (symbol := _only_unknown(own, meanings)) is None:
                continue
            sizes[length] = graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
            sizes[length].meta["val"] = size
            rest = length - own.xreplace({symbol: sympy.Integer(0)}).xreplace(meanings)
            meanings[symbol] = FloorDiv(rest, own.coeff(symbol))
            conditions += [sympy.Eq(PythonMod(rest, own.coeff(symbol)), 0), rest >= 0]
        replaced = {_symbol(str(a)): _plain(known.replace(a)) for a in known.replacements}
        for condition in dict.fromkeys(x.xreplace(replaced).xreplace(meanings) for x in conditions):
            symbols = sorted(condition.free_symbols, key=str)
            if condition is sympy.true or _comes_from_data(condition):
                continue
            if not sizes.keys() >= set(symbols):
                raise ModelError(f"its inputs' sizes do not tell whether {condition} holds")
            operands = tuple(sizes[symbol] for symbol in symbols)
            guard = graph.call_function(_guard(condition, symbols), operands)
            guard.meta["guard"] = condition, symbols


def _only_unknown(size: Any, known: Collection[Any]) -> Any:
    """The one symbol that this size tells, if it grows evenly with that."""
    unknown = [symbol for symbol in size.free_symbols if symbol not in known]
    return unknown[0] if len(unknown) == 1 and size.coeff(unknown[0]).is_positive else None


def _guard(condition: Any, symbols: list[Any]) -> Callable[..., None]:
    def guard(*sizes: int) -> None:
        values = dict(zip(symbols, map(sympy.Integer, sizes), strict=True))
        if not condition.xreplace(values):
            given = ", ".join(f"{symbol} = {size}" for symbol, size in values.items())
            raise ArgumentError(
                f"the model cannot run with {given}: torch.export traced it for {condition}"
            )

    return guard


@contextlib.contextmanager
def _questions(reversed_: Collection[Any] = ()) -> Iterator[dict[Any, None]]:
    """Collects the module's questions about sizes whose answers might differ at sizes of 0 and 1,
    each as the condition that gives PyTorch's answer. Those in `reversed_` get another answer."""
    asked: dict[Any, None] = {}

    def answer(relation: Any, a: Any, b: Any, given: Any) -> Any:
        if _is_pytorchs(sys._getframe(2)) or not isinstance(b, int | torch.SymInt):
            return given
        holds = statically_known_true(given)
        if not holds and not statically_known_false(given):
            return given  # PyTorch adds a guard itself.
        condition = relation(_size(a), _size(b))
        if not _fails_if_tiny(condition := condition if holds else ~condition):
            return given
        asked[condition] = None
        return holds != (condition in reversed_)

    def comparison(name: str) -> Callable[..., Any]:
        own = getattr(torch.SymInt, name)
        return lambda a, b: answer(_RELATIONS[name], a, b, own(a, b))

    def extreme(name: str) -> Callable[..., Any]:
        own = getattr(torch.SymInt, name)

        def choose(a: Any, b: Any) -> Any:
            given, frame = own(a, b), sys._getframe(1)
            while frame.f_back and _is_pytorchs(frame) and _PASSING.fullmatch(frame.f_code.co_name):
                frame = frame.f_back
            if _is_pytorchs(frame) or not isinstance(given, torch.SymInt):
                return given
            taken = _plain(a.node.shape_env.simplify(expression(given)))
            condition = sympy.Eq(_EXTREMES[name](_size(a), _size(b)), taken)
            if _fails_if_tiny(condition):
                asked[condition] = None
            return given + 1 if condition in reversed_ else given

        return choose

    methods: dict[str, Any] = {"__bool__": lambda a: bool(answer(sympy.Ne, a, 0, a != 0))}
    methods |= {name: comparison(name) for name in _RELATIONS} | {x: extreme(x) for x in _EXTREMES}
    with mock.patch.multiple(torch.SymInt, **methods):
        yield asked


def _is_pytorchs(frame: FrameType) -> bool:
    """Whether it is PyTorch's tracing, and no module. That asks about strides all the time."""
    name = frame.f_globals.get("__name__", "")
    return name.partition(".")[0] == "torch" and not name.startswith("torch.nn.")


def _shortcuts(node: fx.Node) -> Iterator[Any]:
    """That its result has the sizes which PyTorch has worked out for it."""
    name = operator_name(node)
    if name == "squeeze":
        given = arguments(node)
        shape, dims = like(given["x"]).shape, given.get("dim", range(like(given["x"]).ndim))
        for size in (shape[n] for n in ([dims] if isinstance(dims, int) else dims) if shape):
            yield sympy.Ne(_size(size), 1) if isinstance(size, torch.SymInt) else sympy.true
    elif name == "slice":
        given = arguments(node)
        size = _size(like(given["x"]).shape[given["dim"]])
        start, end = _place(given["start"], size, 0), _place(given["end"], size, size)
        count = FloorDiv(sympy.Max(end - start, 0) + _size(given["step"]) - 1, _size(given["step"]))
        yield sympy.Eq(count, _size(like(node).shape[given["dim"]]))


def _place(end: Any, size: Any, otherwise: Any) -> Any:
    """An end of a slice, within its axis."""
    if end is None or (type(end) is int and end >= sys.maxsize):
        return otherwise if end is None else size
    given = _size(end)
    is_from_end = given.xreplace(dict.fromkeys(given.free_symbols, sympy.Integer(1 << 20))) < 0
    return sympy.Max(given + size, 0) if is_from_end else sympy.Min(given, size)


def _fails_if_tiny(condition: Any) -> bool:
    """Whether it can fail where some size is 0 or 1."""
    symbols = sorted(condition.free_symbols, key=str)

    def holds(sizes: Iterable[int]) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            return bool(
                condition.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True)))
            )
        return False

    if _comes_from_data(condition):
        return False
    points = itertools.product((0, 1, _ANY, 1 << 20), repeat=len(symbols))
    return any(not holds(point) for point in points if min(point, default=_ANY) < _ANY)


def _comes_from_data(condition: Any) -> bool:
    """What PyTorch takes for granted about such sizes, it asserts in the graph."""
    return any(re.fullmatch(r"u\d+", str(symbol)) for symbol in condition.free_symbols)


def _failing(conditions: Iterable[Any]) -> list[dict[Any, Any]]:
    """The sizes at which these all fail, of each symbol that one of them is about alone."""
    tiny: dict[Any, list[Any]] = {}
    for condition in (x for x in conditions if len(x.free_symbols) == 1):
        (symbol,) = condition.free_symbols
        sizes = tiny.get(symbol, map(sympy.Integer, range(_ANY)))
        tiny[symbol] = [n for n in sizes if not condition.xreplace({symbol: n})]
    return [dict(zip(tiny, sizes, strict=True)) for sizes in itertools.product(*tiny.values())]


def _essence(program: ExportedProgram, sizes: Mapping[Any, Any]) -> object:
    """Its operators at these sizes, but for the views that then change nothing."""
    names: dict[fx.Node, Any] = {}
    lines: list[str] = []

    def shape(x: Any) -> list[Any]:
        return [_size(size).xreplace(sizes) for size in like(x).shape]

    for node in program.graph.nodes:
        name = operator_name(node)
        if isinstance(like(node), torch.SymInt) and not _comes_from_data(_size(node)):
            names[node] = _size(node).xreplace(sizes)
        elif name in _RESHAPES and shape(node) == shape(node.args[0]):
            names[node] = names[node.all_input_nodes[0]]
        else:
            names[node] = f"%{len(lines)}"
            operands = fx.map_arg((node.args, node.kwargs), names.__getitem__)
            lines.append(f"{node.target} {operands}")
    inner = [x.code for x in program.graph_module.children() if isinstance(x, fx.GraphModule)]
    constants = {name: x.tolist() for name, x in program.constants.items()}
    return lines, inner, constants, program.call_spec.out_spec


def _size(x: Any) -> Any:
    return _plain(expression(like(x)))


def _plain(expr: Any) -> Any:
    """With symbols that SymPy does not take to be positive."""
    return expr.xreplace({symbol: _symbol(str(symbol)) for symbol in expr.free_symbols})


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, nonnegative=True)

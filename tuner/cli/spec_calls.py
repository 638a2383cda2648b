"""A spec as a tree of calls, so that another library can run the same computation."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from registry.workload import Workload, ops
from registry.workload.scalar.dtypes import LONG_NAMES
from registry.workload.spec import ARITHMETIC


@dataclass(frozen=True)
class Input:
    position: int
    constant: bool


@dataclass(frozen=True)
class Call:
    """`name` is one of `ops`, of Python's `operator`, or `tuple`. Every argument is spelled out."""

    name: str
    args: tuple[Any, ...]


def read_calls(workload: Workload) -> Call | Input | None:
    """None unless the workload came from a spec."""
    if workload.spec is None or Workload.parse(workload.spec) != workload:
        return None
    tree: Call | Input = _read(ast.parse(workload.spec, mode="eval").body, itertools.count(), {})
    return tree


def bind(
    tree: Any, library: Mapping[str, Callable[..., Any]], arrays: Sequence[Any]
) -> Callable[[], Any]:
    """A function that runs the tree. What depends only on constants is computed here, once."""
    if not isinstance(tree, Call):
        value = arrays[tree.position] if isinstance(tree, Input) else tree
        return lambda: value
    function, parts = library[tree.name], [bind(arg, library, arrays) for arg in tree.args]
    if not any(isinstance(arg, Call) and _varies(arg) for arg in tree.args):
        direct = functools.partial(function, *(part() for part in parts))
        return direct if _varies(tree) else bind(direct(), library, arrays)
    return lambda: function(*[part() for part in parts])


def _varies(tree: Any) -> bool:
    if isinstance(tree, Call):
        return any(map(_varies, tree.args))
    return isinstance(tree, Input) and not tree.constant


def _read(node: ast.expr, positions: Iterator[int], named: dict[str, Any]) -> Any:
    match node:
        case ast.Subscript(kind):
            return Input(next(positions), constant=isinstance(kind, ast.Attribute))
        case ast.NamedExpr(ast.Name(name), value):
            return named.setdefault(name, _read(value, positions, named))
        case ast.Name(name):
            return named[name] if name in named else LONG_NAMES[name]
        case ast.Tuple(items) | ast.List(items):
            values = tuple(_read(item, positions, named) for item in items)
            return Call("tuple", values) if _has_tensor(values) else values
        case ast.UnaryOp(sign, operand):
            value = _read(operand, positions, named)
            return _arithmetic("mul", value, -1) if isinstance(sign, ast.USub) else value
        case ast.BinOp(left, symbol, right):
            name = ARITHMETIC[type(symbol)].__name__
            return _arithmetic(name, _read(left, positions, named), _read(right, positions, named))
        case ast.Call(ast.Name(name), args, keywords):
            given = inspect.signature(getattr(ops, name)).bind(
                *[_read(arg, positions, named) for arg in args],
                **{
                    str(keyword.arg): _read(keyword.value, positions, named) for keyword in keywords
                },
            )
            given.apply_defaults()
            return Call(name, given.args)
    return ast.literal_eval(node)


def _arithmetic(name: str, *operands: Any) -> Any:
    return Call(name, operands) if _has_tensor(operands) else getattr(operator, name)(*operands)


def _has_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Call | Input) for value in values)

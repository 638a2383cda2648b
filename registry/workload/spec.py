"""Text specs: Python expressions over `ops`, which are read with `ast` and never evaluated."""

from __future__ import annotations

import ast
import difflib
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from registry.errors import SpecError, WorkloadError
from registry.workload import ops, te
from registry.workload.scalar.dtypes import LONG_NAMES, SHORT_NAMES
from registry.workload.scalar.index import Index
from registry.workload.tensor import Tensor

MAX_SPEC_LENGTH = 4096
MAX_SPEC_NESTING = 64

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(ops, name) for name in ops.__all__}
_EXAMPLE = "dense(f32[8,64], const.f32[32,64])"
# What word processors and web pages put in place of the characters that were typed.
_PLAIN = str.maketrans("‘’“”−", "''\"\"-", "\ufeff\u200b")


@dataclass(frozen=True)
class Input:
    position: int
    constant: bool


@dataclass(frozen=True)
class Call:
    """`name` is an operator's, one of Python's `operator`, or `tuple`. No argument is left out."""

    name: str
    args: tuple[Any, ...]


def add_operator(name: str, function: Callable[..., Any]) -> None:
    """Let specs call `function` by this name. It takes `te` tensors, and then its settings."""
    if not name.isidentifier() or iskeyword(name):
        raise WorkloadError(f"{name!r} cannot name an operator: it must be a Python identifier")
    if name in (*OPERATORS, *LONG_NAMES, "const"):
        raise WorkloadError(f"the name '{name}' is taken in specs; give the operator another")
    OPERATORS[name] = function


def parse_spec(spec: str) -> tuple[list[Tensor], list[Tensor], str]:
    """The inputs, the outputs, and the spec in its standard spelling."""
    reader = _Reader(spec)
    result = reader.read(tree := reader.tree)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise reader.error(tree, f"a spec must compute a tensor, as in {_EXAMPLE}")
    return reader.inputs, outputs, _unparse(tree, {})


def spec_calls(spec: str) -> Any:
    """The spec as a tree of `Call`s and `Input`s, so that another library can run it."""
    reader = _Reader(spec)
    return reader.as_call(reader.read(reader.tree))


def bind_spec(spec: str, sizes: Mapping[str, int]) -> str | None:
    """The spec with numbers in place of these dimensions, or None if it cannot be read."""
    try:
        return _unparse(_parse(_one_line(spec)), sizes)
    except SpecError:
        return None


def _one_line(spec: str) -> str:
    if not isinstance(spec, str):
        raise SpecError(f"a spec is text, such as {_EXAMPLE}, not {type(spec).__name__}")
    if len(spec) > MAX_SPEC_LENGTH:
        raise SpecError(f"a spec has at most {MAX_SPEC_LENGTH} characters, not {len(spec)}")
    text = " ".join(re.sub(r"#.*", "", spec).translate(_PLAIN).split())
    if not text:
        raise SpecError(f"the spec is empty; an example is {_EXAMPLE}")
    for column, character in enumerate(text):
        if not character.isprintable() or character == "\\":
            raise _error_at(text, column, 1, f"the character {character!r} cannot be in a spec")
    return text


def _parse(text: str) -> ast.expr:
    too_deep = SpecError(f"a spec is nested at most {MAX_SPEC_NESTING} deep")
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise too_deep from None
        hint = "; a scalar is written f32[()]" if "[]" in text else ""
        if re.match(r"[^:(\[]+:", text):
            hint = "; here a name is given apart, as in Workload.parse(spec, name)"
        column = (error.offset or len(text) + 1) - 1
        raise _error_at(text, column, 1, error.msg + hint) from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_SPEC_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _unparse(tree: ast.expr, sizes: Mapping[str, int]) -> str:
    class Standardise(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id in sizes:
                return ast.Constant(sizes[node.id])
            return ast.Name(SHORT_NAMES.get(node.id, node.id))

        def visit_Call(self, node: ast.Call) -> ast.expr:  # A dimension may be called `pad`.
            args, keywords = ([*map(self.visit, nodes)] for nodes in (node.args, node.keywords))
            return ast.Call(node.func, args, keywords)

        def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
            return ast.Attribute(node.value, SHORT_NAMES.get(node.attr, node.attr))

    text = ast.unparse(Standardise().visit(tree))
    return re.sub(r"\[[^]]*]", lambda shape: shape[0].replace(" ", ""), text)


class _Reader:
    def __init__(self, spec: str) -> None:
        self.text = _one_line(spec)
        self.tree = tree = _parse(self.text)
        self.inputs: list[Tensor] = []
        # Any name in an input's shape is a dimension, and may then be used in arguments too.
        shapes = [node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)]
        names = {n.id for shape in shapes for n in ast.walk(shape) if isinstance(n, ast.Name)}
        self.dims = names.difference(LONG_NAMES, ["const"])
        self.named: dict[str, Tensor] = {}
        self.calls: dict[object, Call | Input] = {}  # What made each result

    def as_call(self, value: object) -> Any:
        if isinstance(value, tuple) and value not in self.calls:
            items = tuple(map(self.as_call, value))
            is_computed = any(isinstance(x, Call | Input) for x in items)
            return Call("tuple", items) if is_computed else value
        return self.calls[value] if isinstance(value, Tensor | tuple) else value

    def _made(self, result: Any, name: str, *args: object) -> Any:
        if isinstance(result, Tensor | tuple):
            self.calls.setdefault(result, Call(name, tuple(map(self.as_call, args))))
        return result

    def read(self, node: ast.expr) -> Any:
        try:
            return self._read(node)
        except SpecError:
            raise
        except WorkloadError as error:
            raise self.error(node, str(error)) from None

    def error(self, node: ast.expr | ast.keyword, message: str) -> SpecError:
        encoded = self.text.encode()  # `ast` counts columns in bytes.
        start, end = (len(encoded[:n].decode()) for n in (node.col_offset, node.end_col_offset))
        return _error_at(self.text, start, end - start, message)

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as number) if number >= 2**63:
                raise self.error(node, "this number does not fit in 64 bits")
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.Tuple(items) | ast.List(items):
                return tuple(self.read(item) for item in items)
            case ast.Name(name):
                return self._name(name)
            case ast.NamedExpr(ast.Name(name) as target, value):
                return self._named(name, target, self.read(value))
            case ast.Subscript():
                return self._input(node)
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp(ast.USub(), operand):
                negated = self._operand(operand)
                return self._made(-negated, "mul", negated, -1)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._operand(operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in _ARITHMETIC:
                return self._arithmetic(symbol, self._operand(left), self._operand(right))
            case ast.BinOp(op=ast.MatMult()):
                raise self.error(node, "write a matrix product as matmul(a, b)")
            case ast.Attribute(ast.Name("const"), name):
                raise self.error(node, f"an input needs a shape, as in const.{name}[2,3]")
        raise self.error(
            node, "a spec may hold only calls of operators, + - * /, numbers, and inputs"
        )

    def _named(self, name: str, target: ast.expr, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise self.error(target, "only a tensor can be named, as in (x := f32[2,3])")
        if name in (*self.named, *self.dims, *LONG_NAMES, "const"):
            raise self.error(target, f"the name '{name}' already means something else")
        self.named[name] = value
        return value

    def _name(self, name: str) -> Tensor | Index | str:
        if name in self.named:
            return self.named[name]
        if name in self.dims:
            return te.dim(name)
        if name in LONG_NAMES:
            return LONG_NAMES[name]
        if name in OPERATORS:
            raise WorkloadError(f"'{name}' is an operator: call it, as in {name}(...)")
        hint = _suggestion(name, [*self.dims, *self.named, "True", "False", "None"])
        raise WorkloadError(
            f"unknown name '{name}'{hint or '.'} An input is written like f32[2,3], text needs "
            "quotes, and a dimension must be in an input's shape. To use an input twice, name it "
            "where it first stands: (x := f32[2,3])."
        )

    def _input(self, node: ast.Subscript) -> Tensor:
        match node.value:
            case ast.Name(name):
                constant = False
            case ast.Attribute(ast.Name("const"), name):
                constant = True
            case _:
                raise self.error(node.value, "an input is written f32[2,3] or const.f32[2,3]")
        if name not in LONG_NAMES:
            hint = _suggestion(name, LONG_NAMES, cutoff=0.7) or "."
            known = ", ".join(SHORT_NAMES.values())
            raise self.error(node.value, f"unknown element type '{name}'{hint} Types: {known}.")
        shape = self.read(node.slice)
        tensor = te.placeholder(shape, LONG_NAMES[name], f"x{len(self.inputs)}", constant=constant)
        self.calls[tensor] = Input(len(self.inputs), constant)
        self.inputs.append(tensor)
        return tensor

    def _call(self, node: ast.Call) -> Any:
        name = ast.unparse(node.func)
        if name.removeprefix("const.") in LONG_NAMES:
            raise self.error(node, f"an input's shape goes in square brackets: {name}[2,3]")
        if name not in OPERATORS:
            hint = _suggestion(name, OPERATORS) or f". Operators: {', '.join(sorted(OPERATORS))}."
            raise self.error(node.func, f"unknown operator '{name}'{hint}")
        function = OPERATORS[name]
        parameters = inspect.signature(function).parameters
        usage = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters.values())
        args = [self.read(arg) for arg in node.args]
        options: dict[str, Any] = {}
        for keyword in node.keywords:
            option = keyword.arg or "**"
            if option in options:
                raise self.error(keyword, f"'{option}' is given twice")
            if option not in parameters:
                hint = _suggestion(option, parameters) or "."
                raise self.error(
                    keyword, f"{name} has no argument '{option}'{hint} It is {name}({usage})."
                )
            options[option] = self.read(keyword.value)
        try:
            given = inspect.signature(function).bind(*args, **options)
        except TypeError as error:
            raise self.error(node, f"{name}: {error}. It is {name}({usage}).") from None
        given.apply_defaults()
        return self._made(function(*args, **options), name, *given.args, *given.kwargs.values())

    def _operand(self, node: ast.expr) -> Tensor | Index | float:
        value = self.read(node)
        if not isinstance(value, Tensor | Index | int | float):
            raise self.error(node, "arithmetic takes numbers, and tensors such as f32[2,3]")
        return value

    def _arithmetic(self, symbol: ast.operator, left: Any, right: Any) -> Any:
        try:
            result = _ARITHMETIC[type(symbol)](left, right)
        except ZeroDivisionError:
            raise WorkloadError("division by zero") from None
        except TypeError:
            raise WorkloadError(
                "tensors take + - * /, and dimensions take + - * // with whole numbers"
            ) from None
        if isinstance(result, int) and abs(result) >= 2**63:
            raise WorkloadError("this number does not fit in 64 bits")
        return self._made(result, _ARITHMETIC[type(symbol)].__name__, left, right)


def _suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    by_lower = {name.lower(): name for name in sorted(known)}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return f"; did you mean '{by_lower[close[0]]}'?" if close else ""


def _error_at(text: str, column: int, width: int, message: str) -> SpecError:
    """The message, then the part of the spec around the cause, which is underlined."""
    start = max(column - 60, 0)
    excerpt = "".join(c if c.isprintable() else "?" for c in text[start : start + 120])
    marker = " " * (column - start) + "^" * max(min(width, start + 120 - column), 1)
    return SpecError(f"{message}\n  {excerpt}\n  {marker}")

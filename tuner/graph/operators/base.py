"""What every operator is: a frozen class with its settings, its traits and its definition."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from registry.errors import ModelError, WorkloadError
from registry.workload import Tensor, spec
from registry.workload.scalar.dtypes import is_integer
from registry.workload.scalar.index import product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Value
from tuner.graph import assume
from tuner.graph.data import Data, as_view
from tuner.graph.exact import known_values, scalars
from tuner.graph.measured import measured, signed, with_plain_sizes
from tuner.graph.quantized import Held, Quantized, real
from tuner.graph.view import View
from tuner.runtime.memory import Array

_MOST_NUMBERS = 1 << 16

# A short list of numbers and sizes. An integer from data is a late dimension, so a call fails if it
# is negative; but in `Offsets` it may be, and in `Scalars` any element from data is its `Value`.
Numbers: TypeAlias = list[Any]
Offsets: TypeAlias = Annotated[Numbers, "signed"]
Scalars: TypeAlias = Annotated[Numbers, "not measured"]

# Every operator by its own name, and those that ONNX or ATen has under another.
OPERATORS: dict[str, type[Operator]] = {}
IN_ONNX: dict[str, type[Operator]] = {}
IN_ATEN: dict[str, type[Operator]] = {}


class OperandError(ModelError):
    def __init__(self, position: int, complaint: str) -> None:
        super().__init__(f"input {position} {complaint}")
        self.position, self.complaint = position, complaint


class Typed(NamedTuple):
    """A value with the type that the model gives it. What has 16 bits there may be held in
    float32, and what has four is held in bytes."""

    held: Held
    dtype: str
    is_rounded: bool = False  # Whether it comes from something quantised
    parts: tuple[tuple[str, Data], ...] = ()  # The further ones of a sequence or an optional


@typing.dataclass_transform(frozen_default=True)
class Operator:
    """A subclass has its settings as fields, and a method `define` from operands to results.

    The annotation of each operand says in which form it comes:

        View, Data       in float32, if it is quantised or has 16 bits
        Held, Typed      as it lies
        Array            its elements, which must follow from constants and sizes
        Numbers          those as a list, or else sizes from data; so too Offsets and Scalars

    `spec`, `onnx` and `aten` name it in the front ends, which pass settings by their names.
    """

    define: ClassVar[Callable[..., Held | Sequence[Held] | Typed]]
    # For each result, the operand whose type it has. None leaves it as `define` made it.
    typed_by: ClassVar[tuple[int | None, ...]] = (0,)
    # It only rearranges its first operand, which therefore stays as narrow as it is.
    moves: ClassVar[bool] = False
    # Some of its results are elements of its operands, up to the sign.
    picks: ClassVar[bool] = False
    # Its results are rounded as quantised values are.
    quantises: ClassVar[bool] = False
    # A small constant that it gives is worked out at once, and stored in the order of its axes.
    folds: ClassVar[bool] = True
    # It runs even if nothing reads its results.
    has_effects: ClassVar[bool] = False

    def __init_subclass__(cls, spec: str = "", onnx: str = "", aten: str = "") -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        OPERATORS[cls.__name__] = cls
        IN_ONNX.update(dict.fromkeys(onnx.split(), cls))
        IN_ATEN.update(dict.fromkeys(aten.split(), cls))
        if spec:
            _add_to_specs(spec, cls)

    def __repr__(self) -> str:
        """With the settings that are not at their defaults."""
        given = ((x.name, getattr(self, x.name), x.default) for x in self.settings())
        shown = ", ".join(f"{name}={x!r}" for name, x, default in given if x != default)
        return type(self).__name__ + (shown and f"[{shown}]")

    @classmethod
    def settings(cls) -> tuple[dataclasses.Field[Any], ...]:
        return dataclasses.fields(cls)  # type: ignore[arg-type]

    @classmethod
    def most_operands(cls) -> int | None:
        parameters = _parameters(cls.define)
        return None if parameters[-1].kind is parameters[-1].VAR_POSITIONAL else len(parameters)

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str | None:
        position = self.typed_by[min(result, len(self.typed_by) - 1)]
        given = None if position is None else operands[position]
        return given and given.dtype

    def commutes_with_scaling(self, x: Quantized) -> bool:
        """Whether it may be applied to the integers of a tensor that has one scale."""
        return self.moves

    def apply(self, operands: Sequence[Typed | None]) -> list[Held]:
        """Its results. An operand that is left out is None."""
        first = operands[0] if operands else None
        if first and isinstance(x := first.held, Quantized) and x.has_one_scale:  # noqa: SIM102
            if self.commutes_with_scaling(x):
                moved = self.apply([first._replace(held=x.values), *operands[1:]])
                return [x._replace(values=as_view(real(each)), axis=0) for each in moved]
        parameters = _parameters(type(self).define)
        last = len(parameters) - 1
        given = [*operands, *[None] * (last + 1 - len(operands))]
        from_data, earlier = list[int](), assume.current().scope.late
        taken = [
            self._operand(x, n, parameters[min(n, last)], from_data) for n, x in enumerate(given)
        ]
        try:
            results = self.define(*taken)
        except (ModelError, TypeError):
            # It needed more than a size can be, such as an axis.
            if from_data and not assume.current().mismatch:
                raise _unknown(from_data[-1]) from None
            raise
        found = results if isinstance(results, list) else [typing.cast("Held", results)]
        if from_data:
            new = assume.current().scope.late - earlier
            found = [with_plain_sizes(x, new) if isinstance(x, View) else x for x in found]
        return found

    def _operand(
        self, x: Typed | None, position: int, parameter: inspect.Parameter, from_data: list[int]
    ) -> Any:
        """`from_data` gains the position of a list that only a call can tell."""
        if x is None and parameter.default is not None:
            raise ModelError(f"it lacks input {position}")

        def is_a(kind: Any) -> bool:
            return parameter.annotation in (kind, kind | None)

        if x is None or is_a(Typed):
            return x
        if is_a(Held):
            return x.held
        data = x.held if self.moves and not isinstance(x.held, Quantized) else real(x.held)
        if is_a(Array):
            return known(data, position)
        for kind, form in ((Numbers, measured), (Offsets, signed), (Scalars, None)):
            if is_a(kind):
                items = _listed(data, position, takes_floats=form is None)
                from_data += [position] * any(isinstance(n, Value) for n in items)
                return [form(n) if form and isinstance(n, Value) else n for n in items]
        return data if is_a(Data) else as_view(data)


def known(x: Data, position: int) -> Array:
    if (values := known_values(x)) is None:
        raise _unknown(position)
    return values


def _listed(x: Data, position: int, takes_floats: bool) -> Numbers:
    if bounds(count := product(x.shape))[0] > _MOST_NUMBERS:
        raise OperandError(position, f"has over {_MOST_NUMBERS:,} numbers")
    if (values := known_values(x)) is not None:
        return scalars(values)
    is_allowed = assume.current().scope.early is not None and isinstance(count, int)
    if not is_allowed or not (takes_floats or is_integer(str(x.dtype))):
        raise _unknown(position)
    return scalars(x)


def _unknown(position: int) -> OperandError:
    return OperandError(position, "must be a constant or follow from shapes")


@functools.cache
def _parameters(define: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(define, eval_str=True).parameters.values())[1:]


def _add_to_specs(name: str, kind: type[Operator]) -> None:
    def function(*tensors: Tensor, **settings: Any) -> Tensor:
        with assume.recording(name) as assumed:
            results = kind(**settings).apply([Typed(View.of(x), x.dtype) for x in tensors])
        if assumed != assume.Assumptions(name):
            raise WorkloadError(f"{name}: the sizes of its operands do not fit for certain")
        return as_view(real(results[0])).tensor()

    operands = inspect.Parameter("tensors", inspect.Parameter.VAR_POSITIONAL)
    named = (x.replace(kind=x.KEYWORD_ONLY) for x in inspect.signature(kind).parameters.values())
    function.__signature__ = inspect.Signature([operands, *named])  # type: ignore[attr-defined]
    spec.add_operator(name, function)

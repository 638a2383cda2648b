"""A workload as a back end's source text, with what a caller must know to run it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from registry.errors import WorkloadError
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, Term, Var, as_index
from tuner.runtime import tape

_N = TypeVar("_N")

Sizes: TypeAlias = Mapping[str, int]
Formula: TypeAlias = Callable[[Mapping[str, Any]], Any]

DEVICE_ALIGNMENT = 256  # What CUDA's allocator gives, and a whole number of any CPU's cache lines.
BAD_INDEX = 1  # A function's status when an index that was read from data is out of range.
BAD_INDEX_ADVICE = (
    "an index in the kernel's data is out of range for the axis that it selects from: "
    "check the indices that you passed"
)


def sized_shape(shape: tuple[Extent, ...], sizes: Mapping[str, _N]) -> tuple[int | _N, ...]:
    return tuple([n if isinstance(n, int) else formula(n)(sizes) for n in shape])


@functools.lru_cache(maxsize=4096)
def formula(extent: Extent) -> Formula:
    """An extent as a function of its dimensions' sizes, which takes microseconds. They may be
    the registers of a tape."""
    index = as_index(extent)
    terms = [(_term(term), scale) for term, scale in index.terms.items()]
    if index.term is not None:
        return terms[0][0]

    def total(sizes: Sizes) -> Any:
        value = index.const
        for term, scale in terms:
            value += term(sizes) * scale
        return value

    return total


def _term(term: Term) -> Formula:
    if isinstance(term, Var):
        return operator.itemgetter(term.name)
    first, *rest = map(formula, term.args)

    def value(sizes: Sizes) -> Any:
        result = first(sizes)
        try:
            for other in rest:
                result = tape.apply(term.op, result, other(sizes))
        except ZeroDivisionError:
            raise WorkloadError(f"the size {term} is divided by zero") from None
        return result

    return value


@dataclass(frozen=True)
class Argument:
    name: str
    shape: tuple[Any, ...]  # Integers, or indices over dimensions.
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * ITEM_BYTES[self.dtype])

    def at(self, sizes: Sizes) -> Argument:
        return Argument(self.name, sized_shape(self.shape, sizes), self.dtype)


@dataclass(frozen=True)
class Launch:
    """One GPU kernel. Its parameters are its function's pointers at `slots`.

    `shared_bytes` is its dynamic shared memory.
    """

    symbol: str
    grid: tuple[Any, ...]
    block: tuple[int, ...]
    shared_bytes: int
    slots: tuple[int, ...]


@dataclass(frozen=True)
class Function:
    """Its pointers are `inputs`, `outputs`, `bound`, `scratch`, then a vector of the sizes of any
    `dims`, then an int32 status if it `checks_indices`. A GPU takes the sizes one by one instead.

    A CPU's is one symbol with a workspace. A GPU's is `launches`, which run in order.
    """

    symbol: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    bound: tuple[Argument, ...] = ()
    workspace_bytes: Any = 0  # An integer, or an index over dimensions.
    dims: tuple[str, ...] = ()
    scratch: tuple[Argument, ...] = ()
    launches: tuple[Launch, ...] = ()
    checks_indices: bool = False
    in_place: tuple[tuple[int, int], ...] = ()  # Outputs, each with the input whose array it may be

    def at(self, sizes: Sizes) -> Function:
        """The description at these sizes. A launch with nothing to do is left out."""
        if not self.dims:
            return self
        sides = (self.inputs, self.outputs, self.bound, self.scratch)
        inputs, outputs, bound, scratch = (tuple(a.at(sizes) for a in side) for side in sides)
        (workspace,) = sized_shape((self.workspace_bytes,), sizes)
        sized = (replace(x, grid=sized_shape(x.grid, sizes)) for x in self.launches)
        launches = tuple(launch for launch in sized if min(launch.grid) > 0)
        rest = (workspace, self.dims, scratch, launches, self.checks_indices, self.in_place)
        return Function(self.symbol, inputs, outputs, bound, *rest)


@dataclass(frozen=True)
class Program:
    """`prepare` runs once: its inputs are constants, by name, and its outputs their packed forms.

    `run` takes the other inputs and the outputs. Each of its bound arguments is, by name, an
    output of `prepare` or a constant as it was given.
    """

    source: str
    run: Function
    prepare: Function | None
    # For each output of `prepare`, a digest of how it is made, then the inputs that it is made of.
    layouts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # If the machine that made it cannot run it, the source of `prepare`, written for that machine.
    packer: str = ""


class Code(NamedTuple):
    """A program, and the machine code that its back end built from it."""

    program: Program
    objects: tuple[bytes, ...]

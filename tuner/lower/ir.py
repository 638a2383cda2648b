"""The loop IR that every back end renders.

Expressions are the workload's own nodes, except that a load reads a `Buffer` at one flat index.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import TRUE, Expr, Load, load, op
from registry.workload.scalar.index import Extent, Index, Var, as_index, dim, product
from registry.workload.scalar.ranges import simplify

# An argument comes from the caller. A shared buffer lasts for the call, and a thread buffer for
# one iteration of a parallel loop. A register is indexed by constants once loops are unrolled.
Scope: TypeAlias = Literal["argument", "shared", "thread", "register"]
LoopKind: TypeAlias = Literal["serial", "parallel", "unroll", "vectorize"]
# Arguments, by name, that are the leading corner of a larger array, with the shape of that array.
Within: TypeAlias = Mapping[str, tuple[Extent, ...]]


@dataclass(frozen=True, eq=False)
class Buffer:
    """`origin` is where its first element lies in the tensor of which it holds a box.

    With `skewed`, rows that would be a multiple of 2 KiB apart get a cache line between them, or
    they would all compete for the same few sets of the cache. With `of`, it is only another
    type for the bytes of that argument.
    """

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    scope: Scope
    origin: tuple[Index, ...] | None = None
    skewed: bool = False
    of: Buffer | None = None

    @cached_property
    def strides(self) -> tuple[Extent, ...]:
        """The size of the whole, then the step along each dimension."""
        strides: list[Extent] = [1]
        item = ITEM_BYTES[self.dtype]
        for size in reversed(self.shape):
            step = strides[0]
            if (
                self.skewed
                and size != 1
                and isinstance(step, int)
                and step
                and not step * item % 2048
            ):
                strides[0] = step + 64 // item
            strides.insert(0, product((strides[0], size)))
        return tuple(strides)

    @property
    def size(self) -> Extent:
        return self.strides[0]

    @property
    def bytes(self) -> Extent:
        return self.size * ITEM_BYTES[self.dtype]

    def local(self, indices: Sequence[Expr]) -> list[Expr]:
        starts = self.origin or [as_index(0)] * len(self.shape)
        return [i - s if isinstance(i, Index) else i for i, s in zip(indices, starts, strict=True)]

    def offset(self, indices: Sequence[Expr]) -> Expr:
        regular = as_index(0)
        from_data: list[Expr] = []
        for index, stride in zip(self.local(indices), self.strides[1:], strict=True):
            if isinstance(index, Index):
                regular += index * stride
            else:
                from_data.append(op("mul", index, as_index(stride)))
        total: Expr = simplify(regular)
        for part in from_data:
            total = op("add", part, total)
        return total

    def at(self, indices: Sequence[Expr]) -> Load:
        return load(self, (self.offset(indices),))


class Lanes(NamedTuple):
    """A statement runs for the first `active` values of `var`, whose extent is the vector width."""

    var: Var
    active: int

    @property
    def width(self) -> int:
        assert isinstance(self.var.extent, int)
        return self.var.extent


class Store(NamedTuple):
    """`target = value` where `mask` holds; nothing is read where it does not.

    A register's other lanes become undefined, unless `keep`.
    """

    target: Load
    value: Expr
    mask: Expr = TRUE
    keep: bool = False
    lanes: Lanes | None = None


class Fold(NamedTuple):
    """The scalar register `target` becomes all the lanes of `value`, combined by `op`."""

    target: Load
    op: str
    value: Expr
    lanes: Lanes


class Hint(NamedTuple):
    """`target` will be read: at once if `near`, else later. It may lie outside its buffer."""

    target: Load
    near: bool = True


class For(NamedTuple):
    """`extent` may be below the variable's own, or negative. A vector loop has a `lane`.

    A serial loop is to take several `steps` between one test of its counter and the next, and
    its variable counts from `start`. Unrolling removes both.
    """

    var: Var
    extent: Index
    kind: LoopKind
    body: Block
    lane: Var | None = None
    steps: int = 1
    start: Index | None = None


class Parallel(NamedTuple):
    """Every combination of `vars`, in any order and on any thread, `grain` or more for each."""

    vars: tuple[Var, ...]
    body: Block
    grain: int = 1


class If(NamedTuple):
    condition: Expr
    then: Block
    otherwise: Block = ()


Statement: TypeAlias = Store | Fold | Hint | For | Parallel | If
Block: TypeAlias = Sequence[Statement]


class Function(NamedTuple):
    """Each of `nests` is one root stage or whole pack: on a GPU, one launch.

    Extents and indices may name `dims`, whose sizes come with each call.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    bound: tuple[Buffer, ...]
    nests: tuple[Block, ...]
    dims: tuple[Var, ...] = ()


class Module(NamedTuple):
    run: Function
    prepare: Function | None


def dims_of(names: Iterable[str], within: Within) -> tuple[Var, ...]:
    """A workload's dimensions, then those that only the arrays around its arguments have."""
    more = {var for shape in within.values() for size in shape for var in as_index(size).vars}
    return tuple(dict.fromkeys((*map(dim, names), *sorted(more, key=str))))


def leaves(block: Iterable[Statement]) -> Iterator[Store | Fold | Hint]:
    for statement in block:
        if isinstance(statement, For | Parallel):
            yield from leaves(statement.body)
        elif isinstance(statement, If):
            yield from leaves((*statement.then, *statement.otherwise))
        else:
            yield statement


def forks(statement: Statement) -> bool:
    """Whether it is a parallel region, or holds one."""
    if isinstance(statement, If):
        return any(map(forks, (*statement.then, *statement.otherwise)))
    if isinstance(statement, For):
        return any(map(forks, statement.body))
    return isinstance(statement, Parallel)


def expressions(statement: Store | Fold | Hint) -> tuple[Expr, ...]:
    if isinstance(statement, Store):
        return statement.target, statement.value, statement.mask
    return (statement.target, statement.value) if isinstance(statement, Fold) else statement[:1]

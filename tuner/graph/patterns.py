"""Tells stages apart by how they read their operands."""

from __future__ import annotations

from enum import Enum, auto

from registry.workload import Tensor
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import COMPARISONS, Expr, Load, Op, loads, walk
from registry.workload.scalar.index import Atom, Index, Var


class Pattern(Enum):
    """`i` and `j` are axes of the result, and `k` is reduced."""

    ELEMENTWISE = auto()  # Any other stage that reduces nothing.
    COPY = auto()  # x[j, i - 1], perhaps with a fill around or between its elements
    JOIN = auto()  # x[i] if i < n else y[i - n]
    RESAMPLE = auto()  # x[i // 2], or x at positions that are computed in floats
    REDUCTION = auto()  # Any other stage that reduces.
    WINDOW = auto()  # padded[2 * i + k]
    MATRIX_PRODUCT = auto()  # x[..., i, k] * w[k, j], or any product with a constant
    BATCHED_PRODUCT = auto()  # x[b, i, k] * y[b, k, j]
    SEQUENTIAL = auto()  # An update, or a scan's result


def pattern_of(stage: Tensor) -> Pattern:
    reads = [] if stage.body is None else loads(stage.body)
    if stage.is_sequential:
        return Pattern.SEQUENTIAL
    if stage.reducer:
        return _reduction(reads)
    if any(is_float(node.dtype) for read in reads for node in walk(*read.indices)):
        return Pattern.RESAMPLE
    return _movement(stage) or Pattern.ELEMENTWISE


def widens(stage: Tensor) -> bool:
    """Whether it makes float32 of one tensor of bytes or of 16-bit floats."""
    varying = [x for x in stage.producers if not x.constant and x.shape]
    narrow = len(varying) == 1 and varying[0].dtype in ("int8", "uint8", "float16", "bfloat16")
    return narrow and stage.dtype == "float32" and not stage.reducer


def _reduction(reads: list[Load]) -> Pattern:
    for read in reads:
        slides = any({"spatial", "reduce"} <= {v.kind for v in i.vars} for i in read.indices)
        # An axis that a reshape has split is indexed in the same way, but is read where it lies.
        if slides and not read.source.reducer and _movement(read.source) is Pattern.COPY:
            return Pattern.WINDOW
    if len(reads) < 2:
        return Pattern.REDUCTION
    by_matrix = sum(var.kind == "spatial" for var in reads[-1].vars) <= 1
    if by_matrix or any(read.source.constant for read in reads):
        return Pattern.MATRIX_PRODUCT
    return Pattern.BATCHED_PRODUCT


def _movement(stage: Tensor) -> Pattern | None:
    """The pattern of a stage that only moves elements, to places that no data decides."""
    conditions: list[Expr] = []
    reads: list[Load] = []
    choices = [] if stage.body is None else [stage.body]
    while choices:
        match node := choices.pop():
            case Op("where", (condition, *branches)) if not loads(condition):
                conditions.append(condition)
                choices += branches
            case _ if conditions and stage.dtype in ("int8", "uint8") and _is_zero_point(node):
                pass
            case Load() if all(isinstance(index, Index) for index in node.indices):
                reads.append(node)
            case _ if isinstance(node, Op | Load) or _axes(node):
                return None
    # A comparison of two axes masks a triangle, and moves nothing.
    if not reads or any(len(_axes(x)) > 1 for x in walk(*conditions) if _is_comparison(x)):
        return None
    if len(reads) > 1:
        return Pattern.JOIN
    # A divided index repeats elements, unless a test of the remainder puts a fill between them.
    repeats = _uses("div", *reads) and not _uses("mod", *conditions)
    return Pattern.RESAMPLE if repeats else Pattern.COPY


def _is_zero_point(node: Expr) -> bool:
    """Bytes are padded with one number, or with a float for each image."""
    return len(_axes(node)) <= (isinstance(node, Op) and node.op == "cast")


def _axes(node: Expr | Atom) -> list[Var]:
    return [var for var in node.vars if var.kind != "dim"]


def _is_comparison(node: Expr) -> bool:
    return isinstance(node, Op) and node.op in COMPARISONS


def _uses(operation: str, *roots: Expr) -> bool:
    """Whether some index in them applies this operation to an axis."""
    terms = (term for node in walk(*roots) if isinstance(node, Index) for term in node.terms)
    atoms = (term for term in terms if isinstance(term, Atom) and _axes(term))
    return any(atom.op == operation or _uses(operation, *atom.args) for atom in atoms)

"""What an expression is, at three levels of detail, and with that the order of its operands.

Every text here ends up in a stored hash: changing one needs a new `CANONICAL_VERSION`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from registry.workload.scalar.expr import COMMUTATIVE, COMPARISONS, Const, Expr, Load, Op, load, op
from registry.workload.scalar.index import Extent, Index, Term, Var
from registry.workload.tensor import Tensor

Pattern = tuple[tuple[int, ...], ...]

# These close the tuples that they sort in, so that an operand with more axes comes first.
_END = 1000
_INDEX: Pattern = ((_END + 1,),)
_LITERAL: Pattern = ((_END + 2,),)


class Key(NamedTuple):
    """Operands sort by these fields in turn.

    Each field knows more than those before it. So whatever agrees on the first few, as the
    stages of an anchor match or of a family do, also agrees on the order as far as they decide it.
    """

    pattern: Pattern  # The axes in its first load's indices, innermost index first.
    opaque: str  # The family key, blind to what is loaded.
    family: str
    inputs: tuple[int, ...]  # The positions of the inputs that it depends on.
    exact: str


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def input_key(tensor: Tensor, position: int, dims: Mapping[Var, str]) -> Key:
    kind = f"{'const' if tensor.constant else 'input'} {tensor.dtype}"
    exact = f"{kind} {position} {_extents_text(tensor.shape, dims)}"
    return Key((), "", f"{kind} {len(tensor.shape)}", (position,), exact)


def sort_stage(
    stage: Tensor, producers: Mapping[Tensor, Key], dims: Mapping[Var, str], state: int | None
) -> tuple[Expr, Key]:
    """The stage's body with commutative operands in order, and the stage's key.

    A `state` has its number in the key, since two that start alike go on to differ.
    """
    assert stage.body is not None
    body, key = _Sorter(stage, producers, dims).visit(stage.body)
    head = f"{len(stage.axes)} {len(stage.reduce_axes)} {stage.dtype} {stage.reducer}"
    head += "" if state is None else f" state {state}"
    family = digest(f"{head} {key.family}")
    exact = digest(f"{head} {_extents_text(stage.extents, dims)} {key.exact}")
    return body, Key((), f"{head} {key.opaque}", family, key.inputs, exact)


class _Sorter:
    def __init__(
        self, stage: Tensor, producers: Mapping[Tensor, Key], dims: Mapping[Var, str]
    ) -> None:
        self.producers = producers
        # Reduction axes count from below zero, which puts A[i, k] before B[k, j].
        axes = (*stage.reduce_axes, *stage.axes)
        self.numbers = {axis: n for n, axis in enumerate(axes, -len(stage.reduce_axes))}
        self.names = {**dims, **{axis: f"a{n}" for axis, n in self.numbers.items()}}
        self.done: dict[Expr, tuple[Expr, Key]] = {}

    def visit(self, node: Expr) -> tuple[Expr, Key]:
        result = self.done.get(node)
        if result is None:
            if isinstance(node, Op):
                result = self._op(node)
            elif isinstance(node, Load):
                result = self._load(node)
            elif isinstance(node, Const):
                result = node, Key(_LITERAL, "#", "#", (), f"{node.dtype}:{node.value!r}")
            else:
                axes = self._axes(node)
                family = f"index{axes}" if axes else "#"
                exact = _index_text(node, self.names)
                result = node, Key(_INDEX if axes else _LITERAL, family, family, (), exact)
            self.done[node] = result
        return result

    def _load(self, node: Load) -> tuple[Expr, Key]:
        source = self.producers[node.source]
        visited = [self.visit(index) for index in node.indices]
        pattern = (*((*self._axes(index), _END) for index in reversed(node.indices)), (_END,))
        heads = f"load {node.dtype}", f"load {source.family}", f"load {source.exact}"
        key = _joined(pattern, heads, [key for _, key in visited], source.inputs)
        return load(node.source, tuple(index for index, _ in visited)), key

    def _op(self, node: Op) -> tuple[Expr, Key]:
        visited = [self.visit(arg) for arg in node.args]
        if node.op in COMMUTATIVE:
            visited.sort(key=lambda pair: pair[1])
        args, keys = zip(*visited, strict=True)
        head = f"{node.op} {node.dtype}"
        key = _joined(min(key.pattern for key in keys), (head, head, head), keys)
        if node.op in COMPARISONS and all(isinstance(arg, Index) for arg in args):
            key = key._replace(exact=self._comparison(node.op, args[1] - args[0]))
        if key.pattern >= _INDEX and node.dtype == "bool":
            key = Key(_INDEX, "guard", "guard", (), key.exact)
        elif key.pattern == _LITERAL:  # It may be a literal once its dimensions are bound.
            key = Key(_LITERAL, "#", "#", (), key.exact)
        return op(node.op, *args, dtype=node.dtype), key

    def _comparison(self, name: str, excess: Index) -> str:
        """The same text for `i >= 1`, `i > 0` and `i - 1 >= 0`."""
        if name in ("lt", "le"):
            return f"0<={_index_text(excess - (name == 'lt'), self.names)}"
        return f"0 {name} {min(_index_text(side, self.names) for side in (excess, -excess))}"

    def _axes(self, node: Expr) -> list[int]:
        used = _moving(node) if isinstance(node, Index) else node.vars
        return sorted(self.numbers[var] for var in used if var.kind != "dim")


def _moving(index: Index) -> set[Var]:
    """The variables that the value depends on: not those that are only broadcast along."""
    found: set[Var] = set()
    for term in index.terms:
        if isinstance(term, Var):
            found.add(term)
        elif term.op != "broadcast":
            found.update(*map(_moving, term.args))
    return found


def _joined(
    pattern: Pattern, heads: tuple[str, str, str], parts: Sequence[Key], inputs: Iterable[int] = ()
) -> Key:
    return Key(
        pattern,
        _call(heads[0], [part.opaque for part in parts]),
        _call(heads[1], [part.family for part in parts]),
        tuple(dict.fromkeys((*inputs, *(n for part in parts for n in part.inputs)))),
        _call(heads[2], [part.exact for part in parts]),
    )


def _call(head: str, args: list[str]) -> str:
    # Shared subexpressions would otherwise double the text at every level.
    text = f"{head}({','.join(args)})"
    return text if len(text) <= 256 else digest(text)


def _extents_text(extents: Iterable[Extent], dims: Mapping[Var, str]) -> str:
    return ",".join(str(e) if isinstance(e, int) else _index_text(e, dims) for e in extents)


def _index_text(index: Index, names: Mapping[Var, str]) -> str:
    terms = sorted(f"{scale}*{_term_text(term, names)}" for term, scale in index.terms.items())
    return "+".join((*terms, str(index.const)))


def _term_text(term: Term, names: Mapping[Var, str]) -> str:
    if isinstance(term, Var):
        return names[term]
    args = [_index_text(arg, names) for arg in term.args]
    return f"{term.op}({','.join(args if term.op in ('div', 'mod') else sorted(args))})"

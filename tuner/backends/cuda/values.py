"""Expressions as CUDA C: names, indices in 32 bits where they fit, and values computed once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable

from registry.target.gpu import VECTOR_BYTES
from registry.target.instructions import DOTS
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import COMPARISONS, Const, Expr, Load, Op, children, walk
from registry.workload.scalar.index import Atom, Index, Term, Var, as_index
from registry.workload.scalar.ranges import bounds, simplify
from tuner.backends.cuda.arithmetic import TYPES, conversion, dot, literal, operation
from tuner.lower.gpu.places import RingBuffer
from tuner.lower.shared_wheres import shared_wheres

INT_MAX = 2**31 - 1


class Names:
    """Identifiers for one kernel. Each ends in a number, so none is a keyword or a function."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._taken: Counter[str] = Counter()

    def of(self, thing: Hashable, label: str) -> str:
        if thing not in self._names:
            self._names[thing] = self.fresh(label)
        return self._names[thing]

    def fresh(self, label: str) -> str:
        # In lower case, because the compilers' macros are in capitals.
        base = re.sub(r"[^a-z0-9]+", "_", label.lower())[:32].strip("_")
        base = base if base[:1].isalpha() else f"v{base}"
        self._taken[base] += 1
        return f"{base}_{self._taken[base] - 1}"

    def index(self, index: Index) -> str:
        index = simplify(index)
        return self._sum(index, "long long" if _reach(index) > INT_MAX else "int")

    def _sum(self, index: Index, kind: str) -> str:
        text = ""
        for term, coefficient in index.terms.items():
            scale = "" if abs(coefficient) == 1 else f" * {abs(coefficient)}"
            text += f" {'-' if coefficient < 0 else '+'} {self._term(term, kind)}{scale}"
        if index.const or not text:
            text += f" {'-' if index.const < 0 else '+'} {abs(index.const)}"
        return ("-" if text[1] == "-" else "") + text[3:]

    def _term(self, term: Term, kind: str) -> str:
        if isinstance(term, Var):
            name = self.of(term, term.name)
            return name if kind == "int" else f"({kind}){name}"
        texts = [self._sum(arg, kind) for arg in term.args]
        args = [t if re.fullmatch(r"\w+", t) else f"({t})" for t in texts]
        if term.op == "mul":
            return f"({' * '.join(args)})"
        if term.op in ("div", "mod") and bounds(term.args[0])[0] >= 0 < bounds(term.args[1])[0]:
            # Unsigned, so that a power of two is a shift or a mask.
            unsigned = "unsigned" if kind == "int" else "unsigned long long"
            return f"({kind})(({unsigned}){args[0]} {'/' if term.op == 'div' else '%'} {args[1]})"
        return f"tb_{'floordiv' if term.op == 'div' else term.op}<{kind}>({', '.join(texts)})"


class Values:
    """Renders the expressions of one statement. What it uses twice is first named in `lines`."""

    def __init__(self, names: Names, root: Expr, known: dict[Expr, str] | None = None) -> None:
        self.names, self.root = names, root
        self.known = dict(known or {})
        self.lines: list[str] = []
        self._uses = Counter(child for node in walk(root) for child in children(node))

    def text(self, node: Expr) -> str:
        if node in self.known:
            return self.known[node]
        if isinstance(node, Const):
            return literal(node.value, node.dtype)
        if isinstance(node, Index):
            return f"(long long)({self.names.index(node)})"
        text = self.element(node) if isinstance(node, Load) else self._operation(node)
        if self._uses[node] > 1:
            self.known[node] = self.names.fresh("v")
            self.lines.append(f"const {TYPES[node.dtype]} {self.known[node]} = {text};")
        return self.known.get(node, text)

    def element(self, access: Load) -> str:
        (offset,) = access.indices
        if not isinstance(offset, Index):
            at = self.text(offset)
        elif isinstance(access.source, RingBuffer) and access.source.swizzled:
            at = self._swizzled(access.source, simplify(offset))
        else:
            at = self.names.index(offset)
        return f"{self.names.of(access.source, access.source.name)}[{at}]"

    def _swizzled(self, ring: RingBuffer, offset: Index) -> str:
        """Whole groups of eight rows stay outside the swizzle, where they fold into constants."""
        row = as_index(ring.shape[-1]).const
        groups = Index({term: n for term, n in offset.terms.items() if n % (8 * row) == 0})
        mask = row - VECTOR_BYTES // ITEM_BYTES[ring.dtype]
        outside, inside = self.names.index(groups), self.names.index(offset - groups)
        return f"{outside} + tb_swizzle({inside}, {mask})"

    def _operation(self, node: Op) -> str:
        first, last = node.args[0], node.args[-1]
        if node.op == "add" and isinstance(last, Op) and last.op in DOTS:
            return dot(last.op, [self.text(arg) for arg in last.args], self.text(first))
        if node.op == "where":
            return self._where(node)
        if node.op == "cast":
            return conversion(self.text(first), first.dtype, node.dtype)
        indices = [arg for arg in node.args if isinstance(arg, Index)]
        if node.op in COMPARISONS and len(indices) == 2:
            return operation(node.op, [self.names.index(index) for index in indices], "int64")
        return operation(node.op, [self.text(arg) for arg in node.args], first.dtype)

    def _where(self, node: Op) -> str:
        """Only the branch that is taken may read memory, so each keeps its lines to itself."""
        for shared in shared_wheres(node):
            self._uses[shared] += 1  # So that it gets a name.
            self.text(shared)
        condition = self.text(node.args[0])
        outer = self.lines, self.known
        branches = []
        for branch in node.args[1:]:
            self.lines, self.known = [], dict(outer[1])
            branches.append((self.text(branch), self.lines))
        self.lines, self.known = outer
        if not any(lines for _, lines in branches):
            return f"({condition} ? {branches[0][0]} : {branches[1][0]})"
        name = self.names.fresh("v")
        then, otherwise = (
            [f"  {line}" for line in (*lines, f"{name} = {value};")] for value, lines in branches
        )
        self.lines += [f"{TYPES[node.dtype]} {name};", f"if ({condition}) {{", *then]
        self.lines += ["} else {", *otherwise, "}"]
        return name


def _reach(index: Index) -> float:
    """A bound on the size of every partial result."""
    total: float = abs(index.const)
    for term, coefficient in index.terms.items():
        total += max(1, *map(abs, bounds(Index({term: 1})))) * abs(coefficient)
    atoms = (term for term in index.terms if isinstance(term, Atom))
    return max([total, *(_reach(arg) for atom in atoms for arg in atom.args)])

"""Digests of a function's source, and of all else that what it computes depends on."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import operator
import textwrap
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.workload.custom import canonical, plain
from tuner.custom import arrays, values

# Where `functools`, Numba and Triton keep what they wrap, and the options that they wrap it with.
_WRAPPED = "__wrapped__ py_func targetoptions fn func args keywords __func__ __self__ fget value"
_CHANGING = "append appendleft add extend insert update setdefault pop popitem remove discard clear"
_MOST_VALUES, _MOST_DEPTH, _MOST_WATCHED = 20_000, 60, 256
_SMALL = 64  # Elements. A larger array is data, as an argument is, and counts by its shape.
_ALL = object()


class Dependencies:
    """What some functions reach: helpers, globals, closures and defaults, and theirs in turn.

    Libraries count by name. What the functions themselves write, such as a cache or a counter, is
    left out. The code of `versioned` has a digest already, and its package is no library.
    """

    def __init__(self, roots: Sequence[object], versioned: object = None) -> None:
        own = inspect.unwrap(getattr(versioned, "py_func", versioned))  # type: ignore[arg-type]
        self._versioned = getattr(own, "__code__", None)
        self._package = str(getattr(own, "__module__", "")).partition(".")[0]
        self._written: set[tuple[int, object]] = set()
        self.assigned: set[str] = set()  # The names of attributes that they write
        parts = self._walk(roots)
        self._find_writes()
        self.digest = digest(self._walk(roots) if self._written or self.assigned else parts)

    def are_unchanged(self) -> bool:
        """Whether each name still stands for the same object. It is quick enough for every call."""
        return all(map(operator.is_, map(operator.call, self._getters), self._values))

    def _walk(self, roots: Sequence[object]) -> object:
        self._seen: dict[int, tuple[int, object]] = {}
        self._functions: list[types.FunctionType] = []
        self._getters: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._left, self.has_arrays = _MOST_VALUES, False
        return [self._described(root, 0) for root in roots]

    def _described(self, value: Any, depth: int, names: Sequence[str] = ()) -> object:
        """`names` are those that may be looked up in a module."""
        self._left -= 1
        try:
            return self._looked_at(value, depth, names)
        except Exception:  # Any object may be in reach, and some raise at every question.
            return type(value).__name__

    def _looked_at(self, value: Any, depth: int, names: Sequence[str]) -> object:
        if value is None or isinstance(value, values.SCALARS):
            return repr(value)
        if arrays.is_array(value):
            self.has_arrays = True
            is_small = type(value) is np.ndarray and value.size <= _SMALL
            is_constant = is_small and not any(x == id(value) for x, _ in self._written)
            content = plain(value.tolist()) if is_constant else None
            return [str(value.dtype), list(value.shape), arrays.layout(value), content]
        if self._left < 0 or depth > _MOST_DEPTH or (id(value), _ALL) in self._written:
            return type(value).__name__
        if isinstance(value, types.ModuleType):
            used = [x for x in names if x in vars(value)] if self._is_own(value.__name__) else []
            return [value.__name__, self._entries(vars(value), used, depth, names, value)]
        if id(value) in self._seen and not isinstance(value, tuple | frozenset):
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # It stays alive, so its id stays its own.
        return self._opened(value, depth + 1)

    def _opened(self, value: Any, depth: int) -> object:
        is_function = isinstance(value, types.FunctionType)
        if is_function and self._is_own(value.__globals__.get("__name__")):
            return self._function(value, depth)
        if isinstance(value, dict):
            return self._entries(value, list(itertools.islice(value, _MOST_VALUES)), depth)
        if isinstance(value, list) and len(value) <= _SMALL:
            self._watch(value.__len__)
            for place in range(len(value)):
                self._watch(functools.partial(value.__getitem__, place))
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = sorted(value, key=canonical) if isinstance(value, set | frozenset) else value
            return [self._described(x, depth) for x in itertools.islice(items, _MOST_VALUES)]
        if isinstance(value, type):
            if not self._is_own(value.__module__):
                return value.__qualname__
            own = [x for x, item in vars(value).items() if x[:2] != "__" or callable(item)]
            members = self._entries(vars(value), own, depth, owner=value)
            return [members, self._described(value.__bases__, depth)]
        if values.is_record(value) or self._is_own(type(value).__module__):
            state = vars(value) if hasattr(value, "__dict__") else values.attributes(value)
            kept = [name for name in state if name not in self.assigned]
            members = self._entries(state, kept, depth, owner=value)
            return [self._described(type(value), depth), members]
        wrapped = (
            x for x in _WRAPPED.split() if inspect.getattr_static(value, x, None) is not None
        )
        inner = [self._described(getattr(value, name), depth) for name in wrapped]
        is_named = callable(value) or not values.is_handle(value)
        return [plain(value) if is_named else type(value).__name__, *inner]

    def _function(self, function: types.FunctionType, depth: int) -> object:
        self._functions.append(function)
        code, uses = function.__code__, _uses(function.__code__)
        found = [name for name in uses.globals if name in function.__globals__]
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # Its variable has no value yet.
                if (id(cell), _ALL) not in self._written:
                    held = self._watch(functools.partial(getattr, cell, "cell_contents"))
                    cells.append(self._described(held, depth, uses.names))
        # Lambdas that share a line share their source, too.
        is_versioned = code is self._versioned and code.co_name != "<lambda>"
        return [
            None if is_versioned else uses.digest,
            self._entries(function.__globals__, found, depth, uses.names),
            cells,
            [self._described(x, depth) for x in function.__defaults__ or ()],
            self._described(function.__kwdefaults__, depth),
        ]

    def _entries(
        self,
        holder: Mapping[Any, Any],
        keys: Sequence[Any],
        depth: int,
        names: Sequence[str] = (),
        owner: object = None,
    ) -> object:
        found = []
        for key in keys:
            if self._written.isdisjoint([(id(holder), key), (id(owner), key)]):
                item = self._watch(functools.partial(holder.get, key))
                found.append([plain(key), self._described(item, depth + 1, names)])
        return found

    def _watch(self, getter: Callable[[], object]) -> object:
        value = getter()
        if len(self._getters) < _MOST_WATCHED and not isinstance(value, types.ModuleType):
            self._getters.append(getter)
            self._values.append(value)
        return value

    def _is_own(self, module: object) -> bool:
        return not values.is_library(str(module)) or str(module).partition(".")[0] == self._package

    def _find_writes(self) -> None:
        called = {"__call__", *(x for each in self._functions for x in _uses(each.__code__).names)}
        for function in self._functions:
            code = function.__code__
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            is_unused_method = code.co_varnames[:1] == ("self",) and code.co_name not in called
            if is_unused_method and code is not self._versioned:
                continue
            for scope, name, key in _uses(code).writes:
                if scope == "GLOBAL":
                    slot, held = (id(function.__globals__), name), function.__globals__.get(name)
                    self._written.add(slot if key is None else (id(held), key))
                elif name in cells:
                    with contextlib.suppress(ValueError):
                        target = cells[name] if key is None else cells[name].cell_contents
                        self._written.add((id(target), _ALL if key is None else key))
                elif isinstance(key, str):
                    self.assigned.add(key)


class _Uses(NamedTuple):
    """`writes` has a variable's scope and name, and which of its keys or attributes is changed.
    That is `_ALL` if it may be any, and None if the variable itself is assigned."""

    digest: str
    names: tuple[str, ...]
    globals: tuple[str, ...]
    writes: tuple[tuple[str, str, object], ...]


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> _Uses:
    """The names that some code reads and writes, its inner functions included."""
    steps = list(dis.get_instructions(code))
    inner = [_uses(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    names = [*code.co_names, *(name for x in inner for name in x.names)]
    loaded = [x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    loaded += [name for x in inner for name in x.globals]
    writes = (*_writes(steps), *(write for x in inner for write in x.writes))
    distinct = tuple(dict.fromkeys(names)), tuple(dict.fromkeys(loaded))
    return _Uses(digest(_compiled(code)), *distinct, writes)


def _writes(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, str, object]]:
    """In `a[i] = x` or `a.append(x)`, the change starts at the same place in the source as `a`."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    def changes(step: dis.Instruction) -> bool:
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return step.argval in _CHANGING.split()
        return step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR")

    starts = set(map(start, filter(changes, steps)))
    for place, step in enumerate(steps):
        action, scope, *_ = (*step.opname.split("_"), "")
        if action == "STORE" and scope in ("GLOBAL", "DEREF"):
            yield scope, step.argval, None
        elif action == "LOAD" and scope in ("GLOBAL", "DEREF", "FAST") and start(step) in starts:
            first, second = [x for x in steps[place + 1 : place + 6] if x.opname != "COPY"][:2]
            is_attribute = first.opname.endswith("_ATTR") and first.argval not in _CHANGING.split()
            is_key = isinstance(first.argval, str) and first.opname == "LOAD_CONST"
            is_key &= not second.opname.startswith("LOAD")
            yield scope, step.argval, first.argval if is_attribute or is_key else _ALL


def source_digest(function: Any) -> str:
    """A digest of the function's source, without its decorators, comments and layout."""
    function = inspect.unwrap(getattr(function, "py_func", function))
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        tree.decorator_list = []
        return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
    if not hasattr(function, "__code__"):
        raise ArgumentError(f"{function!r} has no source to take a digest of: give it a version=")
    return digest(_compiled(function.__code__))  # It has no source file, as at a prompt.


def _compiled(code: Any) -> object:
    if not isinstance(code, types.CodeType):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
    return [code.co_code.hex(), code.co_names, list(map(_compiled, code.co_consts))]


def digest(parts: object) -> str:
    return hashlib.sha256(canonical(parts).encode()).hexdigest()[:16]

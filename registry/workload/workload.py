"""A workload: a computation from inputs to outputs, in canonical form."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from registry.errors import WorkloadError
from registry.workload import serialize
from registry.workload.canonical import Canonical, bound_extent, rebuilt
from registry.workload.scalar import index
from registry.workload.scalar.expr import Op, walk
from registry.workload.scalar.index import Extent
from registry.workload.scans import scans_by_state
from registry.workload.spec import bind_spec, parse_spec
from registry.workload.tensor import Tensor
from registry.workload.updates import updated_input
from registry.workload.validate import MAX_NAME, check_domain, check_size, valid_name, valid_shape

MAX_JSON_LENGTH = 4_000_000
_NOT_ARITHMETIC = frozenset({"cast", "where", "checked", "bits", "state", "scan", "set_at"})


class Workload(Canonical):
    """What to compute. Two workloads are equal when their `hash` is, whatever their names.

    `stages` are copies of the tensors that it was built from: producers first, under unique
    names, with commutative operands in a fixed order. `outputs` are among them.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        name: str | None = None,
        *,
        spec: str | None = None,
    ) -> None:
        inputs, outputs = _tensors(inputs, "inputs"), _tensors(outputs, "outputs")
        if not outputs:
            raise WorkloadError("a workload needs at least one output")
        for position, tensor in enumerate(inputs):
            if tensor.body is not None:
                raise WorkloadError(f"'{tensor!r}' is computed; an input must be a te.placeholder")
            if tensor in inputs[:position]:
                raise WorkloadError(f"'{tensor!r}' is listed twice among the inputs")
        super().__init__(inputs, outputs)
        self.spec = spec
        default_name = _shortened(spec) if spec else self.outputs[0].name
        self.name = valid_name(default_name if name is None else name, "a workload")

    @classmethod
    def parse(cls, spec: str, name: str | None = None) -> Self:
        """Read a spec such as `relu(dense(f32[8,64], const.f32[32,64]))`."""
        inputs, outputs, text = parse_spec(spec)
        return cls(inputs, outputs, name, spec=text)

    @classmethod
    def from_json(cls, data: str | bytes | Mapping[str, Any]) -> Self:
        """Read what `to_json` wrote, checking it as a new definition is checked."""
        try:
            fields = _json_object(data)
            spec = fields.get("spec")
            if spec is not None and not (isinstance(spec, str) and spec.isprintable()):
                raise WorkloadError("its spec must be one line of text")
            return cls(*serialize.decode(fields), fields.get("name"), spec=spec)
        except WorkloadError as error:
            raise WorkloadError(f"cannot read the workload's JSON: {error}") from None

    def to_json(self) -> str:
        """One line, which holds the whole definition with its names."""
        fields = {"version": serialize.VERSION, "name": self.name, "spec": self.spec}
        definition = serialize.encode(self.inputs, self.stages, self.outputs)
        return json.dumps(fields | definition, separators=(",", ":"), allow_nan=False)

    def bind(self, /, **dims: int) -> Workload:
        """The workload with these dimensions fixed: the same as if it were written with them."""
        for name, size in dims.items():
            if name not in self.dims:
                known = ", ".join(self.dims) or "none"
                raise WorkloadError(f"'{self.name}' has no dimension '{name}'; it has: {known}")
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 0:
                raise WorkloadError(f"{name} must be a whole number from 0 up, not {size!r}")
        if not dims:
            return self
        sizes = {name: int(dims[name]) for name in self.dims if name in dims}
        label = ",".join(f"{name}={size}" for name, size in sizes.items())
        try:
            bound = self._bound_tensors({index.dim(name): n for name, n in sizes.items()})
        except WorkloadError as error:
            raise WorkloadError(f"'{self.name}' is not defined for {label}: {error}") from None
        spec = bind_spec(self.spec, sizes) if self.spec else None
        is_named = not (spec and self.spec and self.name == _shortened(self.spec))
        return Workload(
            [bound[tensor] for tensor in self.inputs],
            [bound[tensor] for tensor in self.outputs],
            _shortened(f"{self.name}[{label}]") if is_named else None,
            spec=spec,
        )

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Every stage's extents. They line up, one for one, across a family."""
        return self._static(extent for stage in self.stages for extent in stage.extents)

    @cached_property
    def anchor_sizes(self) -> tuple[int, ...]:
        return self._static(self.anchor.extents)

    @cached_property
    def flops(self) -> int:
        """Arithmetic operations on elements, each counted as one: 2·M·N·K for a matmul."""
        scans, total = scans_by_state(self.stages), 0
        for stage in self.stages:
            steps = (scan.length for scan in {scans[state] for state in stage.states})
            total += math.prod(self._static((*steps, *stage.extents))) * _operations(stage)
        return total

    @cached_property
    def in_place(self) -> dict[Tensor, Tensor]:
        """The outputs that are an input with some elements changed, each with that input.

        Its code may be given one array for both, and then touches only what changes.
        """
        found = {output: updated_input(output, self.stages) for output in self.outputs}
        sole = [x for x in found.values() if x and not x.constant]
        return {output: x for output, x in found.items() if x and sole.count(x) == 1}

    def _static(self, extents: Iterable[Extent]) -> tuple[int, ...]:
        if self.dims:
            example = ", ".join(f"{name}=..." for name in self.dims)
            raise WorkloadError(f"'{self.name}' has no fixed size; call bind({example}) first")
        return tuple(index.as_index(extent).const for extent in extents)

    def _bound_tensors(self, sizes: Mapping[index.Var, int]) -> dict[Tensor, Tensor]:
        # Accesses need no new check: they were proved to be in range for every size.
        bound: dict[Tensor, Tensor] = {}
        for tensor in (*self.inputs, *self.stages):
            if tensor.body is None:
                shape = valid_shape([bound_extent(extent, sizes) for extent in tensor.shape])
                bound[tensor] = dataclasses.replace(tensor, shape=shape)
            else:
                bound[tensor] = stage = rebuilt(tensor, tensor.name, tensor.body, bound, sizes)
                assert stage.body is not None
                check_size(stage.body, stage.name)
                check_domain(stage)
        return bound

    def __eq__(self, other: object) -> bool:
        return self.hash == other.hash if isinstance(other, Workload) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.hash)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the nodes would lose their interning, and the identity of dimensions.
        return Workload.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Workload {self.name} {self.hash[:12]}>"

    def __str__(self) -> str:
        lines = [str(tensor) for tensor in (*self.inputs, *self.stages)]
        lines.append(f"return {', '.join(tensor.name for tensor in self.outputs)}")
        return "\n  ".join((f"workload {self.name}", *lines))


def _tensors(given: object, what: str) -> list[Tensor]:
    items: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if not isinstance(item, Tensor):
            raise WorkloadError(
                f"a workload's {what} must be tensors from te or ops, not {type(item).__name__}"
            )
    return items


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME else name[: MAX_NAME - 1] + "…"


def _operations(stage: Tensor) -> int:
    assert stage.body is not None
    nodes = [node for node in walk(stage.body) if isinstance(node, Op)]
    count = sum(node.dtype != "bool" and node.op not in _NOT_ARITHMETIC for node in nodes)
    return count + (stage.reducer is not None and not stage.is_sequential)


def _json_object(data: object) -> Mapping[str, Any]:
    if isinstance(data, str | bytes):
        if len(data) > MAX_JSON_LENGTH:
            raise WorkloadError(f"it is longer than {MAX_JSON_LENGTH:,} characters")
        try:
            data = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise WorkloadError(str(error)) from None
    if not isinstance(data, Mapping) or type(data.get("version")) is not int:
        raise WorkloadError("it must be an object with a version, as Workload.to_json writes")
    if data["version"] != serialize.VERSION:
        raise WorkloadError(
            f"it has version {data['version']} and this tunebook reads {serialize.VERSION}; "
            "upgrade tunebook"
        )
    return data

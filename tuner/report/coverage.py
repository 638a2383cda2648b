"""Lay the stored sizes of each family out along the one size that varies most."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from registry.workload import Workload
from registry.workload.scalar.dtypes import SHORT_NAMES
from registry.workload.tensor import Tensor

# An extent is a whole number in an input's brackets; a stride or a scale is not one.
_EXTENT = re.compile(r"(?<=[\[, ])([0-9]{1,18})(?=[0-9, ]{0,200}\])")


class Member(NamedTuple):
    """`row` is its place in the report's table, and `text` says what it computes."""

    row: int
    family: str
    target: int
    text: str


def describe(workload: Workload) -> str:
    """The spec, or for a workload defined in Python a line that has its shapes."""
    if workload.spec:
        return workload.spec
    inputs, outputs = (", ".join(map(_typed, each)) for each in (workload.inputs, workload.outputs))
    return f"{workload.anchor.name}({inputs}) -> {outputs}"


def families(members: Iterable[Member]) -> list[dict[str, Any]]:
    """Each family on each target, the largest first, with a strip for each line of sizes."""
    grouped: dict[tuple[str, int], list[Member]] = defaultdict(list)
    for member in members:
        grouped[member.family, member.target].append(member)
    found = []
    for (family, target), group in sorted(grouped.items(), key=lambda item: -len(item[1])):
        forms: dict[tuple[str, ...], list[tuple[int, list[int]]]] = defaultdict(list)
        for member in group:
            pieces = _EXTENT.split(member.text)
            forms[tuple(pieces[::2])].append((member.row, [int(size) for size in pieces[1::2]]))
        strips = [strip for form, sizes in forms.items() for strip in _strips(form, sizes)]
        strips.sort(key=lambda strip: -len(strip["points"]))
        title = _title(group[0].text)
        found.append({"hash": family[:12], "title": title, "target": target, "strips": strips})
    return found


def _strips(form: Sequence[str], members: Sequence[tuple[int, list[int]]]) -> list[dict[str, Any]]:
    """Write `n` for the extent that leaves the fewest strips, and for those that follow it."""
    columns = list(zip(*(sizes for _, sizes in members), strict=True))
    if not columns:
        return [{"pattern": "".join(form), "points": [[1, row] for row, _ in members]}]

    def along(axis: tuple[int, ...]) -> dict[str, list[list[int]]]:
        varies = len(set(axis)) > 1
        free = [column is axis or (varies and column == axis) for column in columns]
        strips = defaultdict(list)
        for n, (row, sizes) in zip(axis, members, strict=True):
            shown = ["n" if tied else str(size) for tied, size in zip(free, sizes, strict=True)]
            pattern = "".join(a + b for a, b in zip(form, [*shown, ""], strict=True))
            strips[pattern].append([n, row])
        return strips

    fewest = min(map(along, dict.fromkeys(columns)), key=len)
    return [{"pattern": pattern, "points": sorted(points)} for pattern, points in fewest.items()]


def _title(text: str) -> str:
    """The operators, roughly in the order in which they run."""
    calls = re.findall(r"(\w+)\(", text)
    return " · ".join(reversed(calls[:6])) or "elementwise"


def _typed(tensor: Tensor) -> str:
    shape = ",".join(map(str, tensor.shape))
    return f"{'const.' if tensor.constant else ''}{SHORT_NAMES[tensor.dtype]}[{shape}]"

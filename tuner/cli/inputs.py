"""Read the `SPEC|FILE…` arguments and `--dim` sweeps of a command as tasks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from registry.errors import SpecError, WorkloadError

if TYPE_CHECKING:
    from registry.schedule import Task
    from registry.target import Target
    from registry.workload import Workload

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SPEC|FILE...",
        help="A spec such as 'dense(f32[8,64], const.f32[32,64])', or a file with one a line.",
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZES", help="Sizes for a dimension: n=1,2,3. Repeatable."),
]
OneTarget = Annotated[str, typer.Option("--target", help="Such as 'cpu' or 'cpu -threads=1'.")]

_SWEEP = re.compile(r"\s*([^\W\d]\w*)\s*=(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*)")


def read_tasks(
    arguments: Sequence[str],
    dims: Iterable[str] | None = None,
    target: Target | str = "cpu",
    *,
    bind_all: bool = True,
) -> list[Task]:
    """The tasks in order, with `dims` such as `["n=1,2"]`. One error lists every mistake.

    Unless `bind_all`, a dimension without sizes stays dynamic.
    """
    from registry.schedule import Task
    from registry.target import Target
    from tuner.search.tasks import sweep

    sizes, machine = _sizes(dims or ()), Target.parse(target)
    workloads: list[Workload] = []
    mistakes: list[str] = []
    for argument in arguments:
        try:
            workloads += _read(argument)
        except WorkloadError as error:
            mistakes.append(str(error))
    if mistakes:
        raise SpecError("\n".join(mistakes))
    if not workloads:
        raise SpecError(f"there is no workload in {', '.join(arguments) or 'the arguments'}")
    return sweep([Task(workload, machine) for workload in workloads], sizes, bind_all=bind_all)


def _read(argument: str) -> list[Workload]:
    from registry.workload import Workload
    from registry.workload.files import read_workloads

    if argument.lstrip().startswith("{") and not os.path.exists(argument):
        return [Workload.from_json(argument)]
    # Every spec has brackets, so text without any is a mistyped path.
    if os.path.exists(argument) or not re.search(r"[\[(]", argument):
        return read_workloads(argument)
    named = re.fullmatch(r"([^:(\[]+):(.*)", argument, re.DOTALL)
    if named:
        return [Workload.parse(named[2], " ".join(named[1].split()) or None)]
    return [Workload.parse(argument)]


def _sizes(dims: Iterable[str]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for text in dims:
        match = _SWEEP.fullmatch(text)
        if match is None:
            raise typer.BadParameter(
                f"{text!r} is not a name and whole numbers, as in n=1,2,3", param_hint="--dim"
            )
        sizes.setdefault(match[1], []).extend(map(int, match[2].split(",")))
    return sizes

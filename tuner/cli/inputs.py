"""Read the `SPEC|FILE|MODEL.onnx…` arguments and `--dim` sweeps of a command as tasks."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from registry.errors import ArgumentError, SpecError, WorkloadError
from tuner.graph.errors import ModelError

if TYPE_CHECKING:
    from registry.schedule import Task
    from registry.target import Target
    from registry.workload import Workload
    from tuner.graph.model import Model

Sources = Annotated[list[str], typer.Argument(metavar="SOURCE", hidden=True)]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZES", help="Sizes for a dimension: n=1,2,3. Repeatable."),
]
OneTarget = Annotated[
    str, typer.Option("--target", metavar="TARGET", help="Such as 'cpu' or 'cpu -threads=1'.")
]

_NAME = re.compile(r"\w+(\[\w+=[\w=,]+])?")
_SWEEP = re.compile(r"\s*([^\W\d]\w*)\s*=(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*)")


def read_tasks(
    arguments: Sequence[str], dims: Iterable[str] | None = None, target: Target | str = "cpu"
) -> list[Task]:
    """The tasks in order, with `dims` such as `["n=1,2"]`. One error lists every mistake."""
    from registry.schedule import Task
    from registry.target import Target
    from tuner.search.tasks import sweep

    sizes, machine = _sizes(dims or ()), Target.parse(target)
    tasks: list[Task] = []
    mistakes: list[str] = []
    bound: set[str] = set()
    for argument in arguments:
        try:
            if not is_model(argument):
                tasks += [Task(workload, machine) for workload in _read(argument)]
                continue
            for point, model in _models(argument, sizes):
                bound.update(point)
                tasks += [
                    Task(task.workload, machine, name=task.name + suffix(point), weight=task.weight)
                    for task in model.tasks
                ]
        except (WorkloadError, ModelError) as error:
            mistakes.append(str(error))
    if mistakes:
        raise SpecError("\n".join(mistakes))
    if not tasks:
        raise SpecError(f"there is no workload in {', '.join(arguments) or 'the arguments'}")
    done = bound - {name for task in tasks for name in task.workload.dims}
    return sweep(tasks, {k: v for k, v in sizes.items() if k not in done})


def is_model(argument: str) -> bool:
    return argument.lower().endswith(".onnx")


def read_models(
    paths: Sequence[str], dims: Iterable[str] | None
) -> list[tuple[str, dict[str, int], Model]]:
    """Each model at every combination of the sizes given for its dimensions."""
    sizes = _sizes(dims or ())
    models = [(path, *each) for path in paths for each in _models(path, sizes)]
    if unknown := sizes.keys() - {name for _, point, _ in models for name in point}:
        raise ArgumentError(
            f"sizes are given for {min(unknown)!r}, but no model has that dimension"
        )
    return models


def suffix(point: Mapping[str, int]) -> str:
    return f"[{','.join(f'{name}={size}' for name, size in point.items())}]" if point else ""


def _models(path: str, sizes: Mapping[str, list[int]]) -> Iterator[tuple[dict[str, int], Model]]:
    from tuner.frontends.onnx.load import OnnxFile

    file = OnnxFile(path)
    own = {name: dict.fromkeys(sizes[name]) for name in file.dims if name in sizes}
    for values in itertools.product(*own.values()):
        point = dict(zip(own, values, strict=True))
        model = file.model(point)
        if model.dims:
            example = " ".join(f"--dim {name}=1,8" for name in model.dims)
            raise ModelError(f"{path} needs sizes for {', '.join(model.dims)}, as in {example}")
        yield point, model


def _read(argument: str) -> list[Workload]:
    from registry.workload import Workload
    from registry.workload.files import read_workloads

    if argument.lstrip().startswith("{") and not os.path.exists(argument):
        return [Workload.from_json(argument)]
    if _NAME.fullmatch(argument) and not os.path.exists(argument):
        raise SpecError(
            f"cannot read {argument}: it is neither a file nor a spec. If it names a stored "
            "workload, `tunebook show` and `verify` take that; here, give its spec"
        )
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

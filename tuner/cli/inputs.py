"""Read the `SPEC|FILE|MODEL.onnx…` arguments and `--dim` sweeps of a command as tasks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from registry.errors import ArgumentError, ModelError, SpecError, WorkloadError
from tuner.build import made_up
from tuner.graph.wishes import Wishes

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
Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Lower a model's products to int16, bfloat16, int8 or int4."),
]
Fallback = Annotated[
    bool, typer.Option("--fallback", help="Leave what cannot be compiled to ONNX Runtime.")
]

Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", metavar="NAME", help="Compute only this output of a model. Repeatable."
    ),
]
SkipPadding = Annotated[
    bool, typer.Option("--skip-padding", help="Allow zeros in outputs where a token is padding.")
]

_NAME = re.compile(r"\w+(\[\w+=[\w=,]+])?")
_SWEEP = re.compile(r"\s*([^\W\d]\w*)\s*=(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*)")


def read_tasks(
    arguments: Sequence[str],
    dims: Iterable[str] | None = None,
    target: Target | str = "cpu",
    wishes: Wishes | None = None,
) -> list[Task]:
    """The tasks in order, with `dims` such as `["n=1,2"]`."""
    return read_sources(arguments, dims, target, wishes)[0]


def read_sources(
    arguments: Sequence[str],
    dims: Iterable[str] | None,
    target: Target | str,
    wishes: Wishes | None,
) -> tuple[list[Task], list[tuple[Model, dict[str, int]]]]:
    """The tasks, and the models among the sources at their sizes. One error lists every mistake."""
    from registry.schedule import Task
    from registry.target import Target
    from tuner.search.tasks import sweep

    sizes, machine = _sizes(dims or ()), Target.parse(target)
    for name, value in vars(wishes).items() if wishes and not any(map(is_model, arguments)) else ():
        if value not in (None, False):
            advice = ". A spec says its own, as in bf16[8,64]" * (name == "precision")
            option = "--" + name.replace("_", "-").removesuffix("s")
            raise typer.BadParameter(f"it applies to models{advice}", param_hint=option)
    tasks: list[Task] = []
    mistakes: list[str] = []
    models: list[tuple[Model, dict[str, int]]] = []
    for argument in arguments:
        try:
            if not is_model(argument):
                tasks += [Task(workload, machine) for workload in _read(argument)]
                continue
            # One size says what a dimension is. Several are samples of a dynamic one.
            fixed = {name for name, each in sizes.items() if len(set(each)) == 1}
            for point, model in _models(argument, sizes, fixed, wishes):
                models.append((model, point))
                samples = made_up.all_sizes(model, point, machine)
                tasks += [
                    Task(
                        _sampled(x.workload, samples),
                        machine,
                        name=x.name + suffix(point),
                        weight=x.weight,
                        footprint=x.footprint,
                    )
                    for x in model.tasks
                ]
        except (WorkloadError, ModelError) as error:
            mistakes.append(str(error))
    if mistakes:
        raise SpecError("\n".join(mistakes))
    if not tasks:
        raise SpecError(f"there is no workload in {', '.join(arguments) or 'the arguments'}")
    done = {name for _, point in models for name in point} - {
        name for task in tasks for name in task.workload.dims
    }
    return sweep(tasks, {k: v for k, v in sizes.items() if k not in done}), models


def is_model(argument: str) -> bool:
    return argument.lower().endswith(".onnx")


def read_models(
    paths: Sequence[str],
    dims: Iterable[str] | None,
    fixed: Iterable[str] | None,
    wishes: Wishes | None = None,
) -> list[tuple[str, dict[str, int], Model]]:
    """Each model at every combination of the sizes given. It is dynamic in all but `fixed`."""
    sizes = _sizes(dims or ()) | (own := _sizes(fixed or ()))
    models = [(x, *each) for x in paths for each in _models(x, sizes, own, wishes)]
    if unknown := sizes.keys() - {name for _, point, _ in models for name in point}:
        raise ArgumentError(
            f"sizes are given for {min(unknown)!r}, but no model has that dimension"
        )
    return models


def one_size_each(dims: Iterable[str] | None) -> dict[str, int]:
    sizes = _sizes(dims or ())
    if several := [name for name, each in sizes.items() if len(set(each)) > 1]:
        raise typer.BadParameter(
            f"give {several[0]} one size to fix it, or none to serve every size", param_hint="--dim"
        )
    return {name: each[0] for name, each in sizes.items()}


def suffix(point: Mapping[str, int]) -> str:
    return f"[{','.join(f'{name}={size}' for name, size in point.items())}]" if point else ""


def _models(
    path: str,
    sizes: Mapping[str, list[int]],
    fixed: Container[str],
    wishes: Wishes | None,
) -> Iterator[tuple[dict[str, int], Model]]:
    """The model for each point. It is fixed in every dimension where it cannot be dynamic."""
    from tuner.frontends.onnx.load import OnnxFile

    file = OnnxFile(path, wishes or Wishes())
    model_at = functools.cache(lambda pairs: file.model(dict(pairs)))
    own = {name: dict.fromkeys(sizes[name]) for name in file.dims if name in sizes}
    for values in itertools.product(*own.values()):
        point = dict(zip(own, values, strict=True))
        model = model_at(tuple(point.items()))
        if model.dims:
            example = " ".join(f"--dim {name}=1,8" for name in model.dims)
            others = ", ".join(name for name in sizes if name not in own)
            raise ModelError(
                f"{path} needs sizes for {', '.join(model.dims)}, as in {example}"
                + f". It has no dimension {others}" * bool(others)
            )
        with contextlib.suppress(ModelError, WorkloadError):
            dynamic = model_at(tuple((name, n) for name, n in point.items() if name in fixed))
            bound = {_bound(task.workload, point) for task in dynamic.tasks}
            if set(dynamic.dims) <= point.keys() and bound == {x.workload for x in model}:
                model = dynamic
        yield point, model


def _bound(workload: Workload, point: Mapping[str, int]) -> Workload:
    return workload.bind(**{name: point[name] for name in workload.dims if name in point})


def _sampled(workload: Workload, point: Mapping[str, int]) -> Workload:
    from registry.workload.sampled import SampledWorkload

    return SampledWorkload(workload, point) if workload.dims else workload


def _read(argument: str) -> list[Workload]:
    from registry.workload import Workload
    from registry.workload.files import read_workloads
    from tuner.serving.archive import is_archive

    if os.path.isfile(argument) and os.access(argument, os.R_OK) and is_archive(Path(argument)):
        raise SpecError(
            f"{argument} is a saved model, whose schedules are fixed: give the ONNX file that it "
            "was compiled from, or run it with tuner.load"
        )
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

"""Read the `SPEC|FILE|MODEL.onnx…` arguments and `--dim` sweeps of a command as tasks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from registry.errors import ArgumentError, ModelError, SpecError, WorkloadError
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
MaxError = Annotated[
    float | None,
    typer.Option(metavar="SHARE", help="Allow a model's plan this error, such as 0.02."),
]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--samples", metavar="FILE.npz…", help="Real inputs of a model, one in each file."
    ),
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
    return read_sources(arguments, dims, target, wishes).tasks()


class Read(NamedTuple):
    """The sources in their order. A model is there once for each point of the `sizes`."""

    parts: list[Task | tuple[Model, dict[str, int]]]
    sizes: dict[str, list[int]]
    target: Target

    @property
    def models(self) -> list[tuple[Model, dict[str, int]]]:
        return [part for part in self.parts if isinstance(part, tuple)]

    def tasks(self, served: Callable[[Model], Model] = lambda model: model) -> list[Task]:
        """`served` gives a model as its plan has it."""
        from tuner.planning.models import tasks_at
        from tuner.search.tasks import sweep

        tasks = [
            task
            for x in self.parts
            for task in (tasks_at(served(x[0]), x[1], self.target) if isinstance(x, tuple) else [x])
        ]
        done = {name for _, point in self.models for name in point}
        done -= {name for task in tasks for name in task.workload.dims}
        return sweep(tasks, {k: v for k, v in self.sizes.items() if k not in done})


def read_sources(
    arguments: Sequence[str],
    dims: Iterable[str] | None,
    target: Target | str,
    wishes: Wishes | None,
) -> Read:
    """One error lists every mistake."""
    from registry.schedule import Task
    from registry.target import Target

    read = Read([], _sizes(dims or ()), Target.parse(target))
    for name, value in vars(wishes).items() if wishes and not any(map(is_model, arguments)) else ():
        if value is not None and value is not False:
            advice = ". A spec says its own, as in bf16[8,64]" * (name == "precision")
            option = "--" + name.replace("_", "-").removesuffix("s")
            raise typer.BadParameter(f"it applies to models{advice}", param_hint=option)
    # One size says what a dimension is. Several are samples of a dynamic one.
    fixed, mistakes = {name for name, each in read.sizes.items() if len(set(each)) == 1}, []
    for argument in arguments:
        try:
            if is_model(argument):
                for point, model in _models(argument, read.sizes, fixed, wishes):
                    read.parts.extend(_phases_at(model, point, read.sizes))
            else:
                read.parts.extend(Task(workload, read.target) for workload in _read(argument))
        except (WorkloadError, ModelError) as error:
            mistakes.append(str(error))
    if mistakes:
        raise SpecError("\n".join(mistakes))
    if not read.tasks():
        raise SpecError(f"there is no workload in {', '.join(arguments) or 'the arguments'}")
    return read


def _phases_at(
    model: Model, point: dict[str, int], sizes: Mapping[str, list[int]]
) -> Iterator[tuple[Model, dict[str, int]]]:
    """The model itself, unless it is a decoder of two phases."""
    from tuner.graph.phases import phases_of, with_sources
    from tuner.serving.phases import BEAMS

    for phase in phases_of(model):
        for beams in sizes.get(BEAMS.name, [1]) if BEAMS.name in {*phase.dims} - {*point} else [1]:
            each = with_sources(phase, {BEAMS.name: [beams]} | {a: [b] for a, b in point.items()})
            if all(each.values()):  # A batch that is no multiple of the beams has no sources.
                yield phase, {x: each[x][0] for x in each if x in point or x in phase.dims}


def without_samples(
    sources: Sequence[str], given: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """The sources and the files of samples. A shell makes `--samples *.npz` one option and many
    arguments."""
    files = [x for x in sources if given and x.lower().endswith(".npz")]
    return [x for x in sources if x not in files], [*(given or ()), *files]


def sampled_model(sources: Sequence[str], dims: Iterable[str] | None, wishes: Wishes) -> Model:
    """The one model that samples are given for. `dims` are fixed."""
    from tuner.frontends.onnx.load import OnnxFile

    if len(sources) != 1 or not is_model(sources[0]):
        raise typer.BadParameter(
            "they go with one model, and no other source", param_hint="--samples"
        )
    return OnnxFile(sources[0], wishes).model(one_size_each(dims))


def read_sample(path: str) -> dict[str, Any]:
    import numpy as np

    try:
        with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"cannot read {path}: {cause}. A sample is what numpy.savez writes"
        ) from None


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


def _models(
    path: str,
    sizes: Mapping[str, list[int]],
    fixed: Container[str],
    wishes: Wishes | None,
) -> Iterator[tuple[dict[str, int], Model]]:
    """The model for each point. It is fixed in every dimension where it cannot be dynamic."""
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.graph.phases import PhasedModel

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
            # Only with a dynamic batch do a decoder's beams share their keys.
            agree = isinstance(dynamic, PhasedModel) or bound == {x.workload for x in model}
            if set(dynamic.dims) <= point.keys() and agree:
                model = dynamic
        yield point, model


def _bound(workload: Workload, point: Mapping[str, int]) -> Workload:
    return workload.bind(**{name: point[name] for name in workload.dims if name in point})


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

"""Read the `SPEC|FILE|MODEL.onnx…` arguments and `--dim` sweeps of a command as tasks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from registry.errors import ArgumentError, ModelError, SpecError, WorkloadError
from tuner.graph.wishes import Wishes

if TYPE_CHECKING:
    from registry.dispatch.plans import PlanResolution
    from registry.schedule import Task
    from registry.target import Target
    from registry.workload import Workload
    from tuner.graph.model import Model
    from tuner.planning.models import Subject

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
        "--samples",
        metavar="PATH…",
        help="Real inputs: .npz files or their folder, a call in each.",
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
LastLogits = Annotated[
    bool, typer.Option("--last-logits", help="Compute a decoder's logits for its last token only.")
]

_SAMPLE = "A sample holds the inputs of one call by name: numpy.savez(file, **inputs)"
_NAME = re.compile(r"\w+(\[\w+=[\w=,]+])?")
_SWEEP = re.compile(r"\s*([^\W\d]\w*)\s*=(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*)")


def read_tasks(
    arguments: Sequence[str],
    dims: Iterable[str] | None = None,
    target: Target | str = "cpu",
    wishes: Wishes | None = None,
) -> list[Task]:
    """The tasks in order, with `dims` such as `["n=1,2"]`."""
    read = read_sources(arguments, dims, target, wishes)
    return read.tasks(read.subjects)


class Read(NamedTuple):
    """The sources. A subject without sizes takes those at which its plan was tuned."""

    subjects: list[Subject]
    workloads: list[Task]
    target: Target

    def tasks(self, subjects: Iterable[Subject]) -> list[Task]:
        """The layers of the subjects, as their plans have them, and then the other workloads."""
        return [task for x in subjects for task in x.tasks(self.target)] + self.workloads

    def served(self, strict: bool) -> tuple[list[PlanResolution], list[Subject]]:
        """The plans that the open dispatch block gives, and the subjects as these make them.
        A miss is left for the caller to tell."""
        from registry.dispatch.context import MissWarning
        from tuner.build import plans

        answers, subjects = [], []
        for subject in self.subjects:
            model, sizes, _ = subject
            with warnings.catch_warnings(action="ignore", category=MissWarning):
                answers.append(answer := plans.resolved(model, self.target))
            if not sizes and not answer.missed:
                if not answer.plan.sizes.keys() >= set(model.dims):
                    raise ModelError(_needs_sizes(model.name, model.dims))
                sizes = [answer.plan.sizes]
            planned = plans.planned(model, answer.plan, strict)
            subjects.append(subject._replace(model=planned, sizes=sizes))
        return answers, subjects


def read_sources(
    arguments: Sequence[str],
    dims: Iterable[str] | None,
    target: Target | str,
    wishes: Wishes | None,
) -> Read:
    """One error lists every mistake."""
    from registry.schedule import Task
    from registry.target import Target
    from tuner.graph.phases import phases_of
    from tuner.planning.models import Subject
    from tuner.search.tasks import sweep

    sizes, target = _sizes(dims or ()), Target.parse(target)
    for name, value in vars(wishes).items() if wishes and not any(map(is_model, arguments)) else ():
        if value is not None and value is not False:
            advice = ". A spec says its own, as in bf16[8,64]" * (name == "precision")
            option = "--" + name.replace("_", "-").removesuffix("s")
            raise typer.BadParameter(f"it applies to models{advice}", param_hint=option)
    # One size says what a dimension is. Several are samples of a dynamic one.
    fixed, mistakes = {name for name, each in sizes.items() if len(set(each)) == 1}, []
    points: dict[Model, list[Mapping[str, int]]] = {}
    workloads, used = list[Task](), set[str]()
    is_planned = wishes is not None and wishes.max_error is not None
    for argument in arguments:
        try:
            if not is_model(argument):
                workloads += (Task(workload, target) for workload in _read(argument))
                continue
            for point, model in _models(argument, sizes, fixed, wishes, is_planned):
                used |= point.keys()
                if not point.keys() >= set(model.dims):
                    points |= {phase: [] for phase in phases_of(model)}
                    continue
                for phase, each in _phases_at(model, point, sizes):
                    used |= each.keys()
                    points.setdefault(phase, []).append(each)
        except (WorkloadError, ModelError) as error:
            mistakes.append(str(error))
    if mistakes:
        raise SpecError("\n".join(mistakes))
    used -= {name for task in workloads for name in task.workload.dims}
    workloads = sweep(workloads, {name: each for name, each in sizes.items() if name not in used})
    if not workloads and not any(model.tasks for model in points):
        raise SpecError(f"there is no workload in {', '.join(arguments) or 'the arguments'}")
    return Read([Subject(*each) for each in points.items()], workloads, target)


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
    paths = [x for x in sources if given and (x.lower().endswith(".npz") or os.path.isdir(x))]
    files = [file for path in (*(given or ()), *paths) for file in _sample_files(path)]
    return [x for x in sources if x not in paths], files


def _sample_files(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if not (files := sorted(map(str, Path(path).glob("*.npz")))):
        raise ArgumentError(f"there is no .npz file in {path}. {_SAMPLE}")
    return files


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
        raise ArgumentError(f"cannot read {path}: {cause}. {_SAMPLE}") from None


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
    is_planned: bool = False,
) -> Iterator[tuple[dict[str, int], Model]]:
    """The model for each point. It is fixed in every dimension where it cannot be dynamic.
    If it `is_planned`, the sizes of all its dynamic dimensions may be left to the plan."""
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.graph.phases import PhasedModel

    file = OnnxFile(path, wishes or Wishes())
    model_at = functools.cache(lambda pairs: file.model(dict(pairs)))
    own = {name: dict.fromkeys(sizes[name]) for name in file.dims if name in sizes}
    for values in itertools.product(*own.values()):
        point = dict(zip(own, values, strict=True))
        model = model_at(tuple(point.items()))
        if model.dims:
            others = ", ".join(name for name in sizes if name not in own)
            if is_planned and not others and all(name in fixed for name in point):
                yield point, model
                continue
            absent = f". It has no dimension {others}" * bool(others)
            raise ModelError(_needs_sizes(path, model.dims) + absent)
        with contextlib.suppress(ModelError, WorkloadError):
            dynamic = model_at(tuple((name, n) for name, n in point.items() if name in fixed))
            bound = {_bound(task.workload, point) for task in dynamic.tasks}
            # Only with a dynamic batch do a decoder's beams share their keys.
            agree = isinstance(dynamic, PhasedModel) or bound == {x.workload for x in model}
            if set(dynamic.dims) <= point.keys() and agree:
                model = dynamic
        yield point, model


def _needs_sizes(model: str, dims: Sequence[str]) -> str:
    example = " ".join(f"--dim {name}=1,8" for name in dims)
    return f"{model} needs sizes for {', '.join(dims)}, as in {example}"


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

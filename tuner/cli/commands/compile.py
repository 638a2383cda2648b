"""`tunebook compile`: an ONNX file to a saved model, or to a library for C."""

from __future__ import annotations

import contextlib
import shlex
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import inputs, options, output


class Format(StrEnum):
    tunebook = "tunebook"
    c = "c"


def compile_model(
    model: Annotated[Path, typer.Argument(metavar="MODEL", hidden=True)],
    path: Annotated[
        Path | None,
        options.valued("PATH", "Default: MODEL's name with .tunebook, or for C a folder.", "-o"),
    ] = None,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    targets: Annotated[
        list[str] | None,
        options.valued("TARGET", "Any CPU. Repeat it to choose at loading.", "--target"),
    ] = None,
    format: Annotated[Format, typer.Option(help="c is a shared library.")] = Format.tunebook,
    dim: Annotated[
        list[str] | None,
        options.valued("NAME=SIZE", "Fix a dimension. Repeatable.", "--dim", "--fix"),
    ] = None,
    precision: inputs.Precision = None,
    max_error: inputs.MaxError = None,
    outputs: inputs.Outputs = None,
    skip_padding: inputs.SkipPadding = False,
    last_logits: inputs.LastLogits = False,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Compile a model into one file to deploy, or into a library for C.

    Its layers get the registry's schedules. Dimensions that are not fixed take any size.
    """
    from registry.dispatch import dispatch
    from registry.target import Target
    from tuner.build.compile import compile
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.graph.wishes import Wishes
    from tuner.serving.archive import is_archive

    machines = list(dict.fromkeys(map(Target.parse, targets or ["cpu"])))
    path = path or Path(model.stem + ".tunebook" * (format is Format.tunebook))
    if format is Format.c and path.exists() and not path.is_dir():
        raise typer.BadParameter(f"{path} is a file, and --format c fills a folder")
    if not force and path.is_file() and path.stat().st_size and not is_archive(path):
        raise typer.BadParameter(f"{path} is not a saved model: --force replaces it all the same")
    sizes = inputs.one_size_each(dim)
    wishes = Wishes(precision, False, outputs, skip_padding, max_error, last_logits)
    loaded = OnnxFile(model, wishes).model(sizes)
    with contextlib.ExitStack() as stack:
        block = stack.enter_context(dispatch(*options.sources(db, stack, at)))
        run, *others = (compile(loaded, machine) for machine in machines)
        run.save(path, also=others, format=format.value)
    files = [path / "libmodel.so", path / "model.weights"] if format is Format.c else [path]
    size = sum(file.stat().st_size for file in files)
    kinds = Counter(answer.kind for answer in block.resolutions)
    if json:
        facts = {"path": str(path), "bytes": size, "layers": len(run.model.layers)}
        return output.print_json(
            facts
            | {
                "dynamic": list(loaded.dims),
                "schedules": kinds,
                "plan": run.plan.kind,
                "error": run.plan.error,
            }
        )
    kind = f"{', '.join(loaded.dims)} dynamic" if loaded.dims else "fixed sizes"
    output.say(
        f"Saved {path} ({size / 1e6:,.1f} MB): {len(run.model.layers)} layers with "
        f"{kind}. Schedules{', for all sizes' * bool(loaded.dims)}: "
        f"{', '.join(f'{n} {kind}' for kind, n in kinds.items())}."
    )
    if max_error is not None:
        output.say(run.plan.explain())
    elif not precision and any(x.plan.choices.get("samples") for x in block.plans):
        output.note("This is the file's own precision. To compile a stored plan, give --max-error.")
    if format is Format.c:
        arrays = shlex.join(f"{name}.npy" for name in loaded.inputs)
        output.say(
            "To try it, with a .npy file for each input (`unzip` gets them from a sample):\n"
            f"  cd {shlex.quote(str(path))}\n"
            "  cc example.c -o example -L. -lmodel -Wl,-rpath,'$ORIGIN'\n"
            f"  ./example {arrays}"
        )

"""Writes a model for C: the library, its header, its weights and an example."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from registry.errors import ArgumentError
from registry.files import replacing
from tuner.backends.cpu.c.linking import c_compiler, link
from tuner.backends.cpu.c.objects import Objects
from tuner.backends.cpu.c.tables import Tables
from tuner.backends.cpu.c.weights import Section
from tuner.runtime import jit
from tuner.serving.executor import Executor

_RUNTIME = Path(__file__).with_name("runtime")
_FOR_USERS = ("model.h", "example.c")


def export(folder: Path, builds: Sequence[Sequence[Executor]]) -> None:
    """Nothing in the folder is replaced until all has been made."""
    targets = [phases[0].target for phases in builds]
    if any(x.kind != "cpu" for x in targets) or len({x.machine for x in targets}) > 1:
        named = " and ".join(f"'{x}'" for x in targets)
        raise ArgumentError(f"a library for C is for CPUs of one architecture, not for {named}")
    if not all(code.program.source for x in builds for each in x[0].codes for code in each):
        raise ArgumentError(
            "a loaded model has only machine code: save tuner.compile(run.model) for C instead"
        )
    if _is_foreign(folder / "model.h"):
        raise ArgumentError(f"'{folder}' has a model.h that tunebook did not write: choose another")
    compiler, objects = c_compiler(targets[0].machine), Objects(targets[0].machine)
    with replacing(folder / "model.weights") as weights, tempfile.TemporaryDirectory() as work:
        tables = Tables(objects)
        with weights.open("w+b") as file:
            for phases in sorted(builds, key=lambda x: -len(jit.portable_features(x[0].target))):
                tables.add([x.unwatched() for x in phases], Section(file))
        parts = [Path(work, "tables.c")]
        parts[0].write_text(tables.source(weights.stat().st_size))
        for n, data in enumerate(objects):
            parts.append(Path(work, f"{n}.o"))
            parts[-1].write_bytes(data)
        parts += (x for x in sorted(_RUNTIME.glob("*.c")) if x.name not in _FOR_USERS)
        link(compiler, parts, _RUNTIME, library := Path(work, "libmodel.so"))
        sources = [library, _RUNTIME / "model.h"]
        if not (folder / "example.c").exists():  # Users make their own program of it.
            sources.append(_RUNTIME / "example.c")
        for source in sources:
            with replacing(folder / source.name) as copy:
                shutil.copy(source, copy)


def _is_foreign(header: Path) -> bool:
    return header.is_file() and b"tunebook_open" not in header.read_bytes()

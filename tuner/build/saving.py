"""Writes a compiled model to one file, or has it written for C."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from registry.errors import ArgumentError, ModelError
from registry.files import replacing
from tuner.backends.choice import backend_for
from tuner.build.contents import Contents
from tuner.build.origin import Origin, described, weight_keys
from tuner.runtime.encoding import encoded
from tuner.runtime.memory import Array
from tuner.serving import archive, image
from tuner.serving.executor import Executor

_Blocks: TypeAlias = Iterable[tuple[str, bytes | Array]]


def save(path: object, own: Contents, others: Sequence[Any], format: str) -> None:
    """A file that is there is replaced whole, so processes that have loaded it go on."""
    if format not in ("tunebook", "c"):
        raise ArgumentError(f"the format is 'tunebook' or 'c', not {format!r}")
    destination, builds = archive.path_of(path), [own, *_contents_of(others, own)]
    try:
        if format == "c":
            executors = [[x for x, _ in each.phases] for each in builds]
            return backend_for(executors[0][0].target).export(destination, executors)
        with replacing(destination) as scratch:
            blocks = (
                (archive.prefix_of(n) + name, block)
                for n, each in enumerate(builds)
                for name, block in _blocks(each)
            )
            archive.write(scratch, blocks)
    except OSError as error:
        raise ModelError(f"cannot write {str(destination)!r}: {error.strerror or error}") from None


def _contents_of(others: Sequence[Any], own: Contents) -> list[Contents]:
    if not isinstance(others, list | tuple) or not all(hasattr(x, "contents") for x in others):
        raise ArgumentError("`also` is a list of the same model, compiled for other targets")
    found: list[Contents] = [x.contents for x in others]
    if len({each.phases[0][0].target for each in (own, *found)}) <= len(found):
        raise ArgumentError("a file has one model a target, and two of these have the same")
    for other in (x for x in found if x.arguments != own.arguments):
        raise ArgumentError(f"{other.phases[0][0].blueprint.title} has other inputs or outputs")
    return found


def _blocks(contents: Contents) -> _Blocks:
    """What a load touches comes first, and ends with the block "model"."""
    target = contents.phases[0][0].target
    backend = backend_for(target)
    made_for = {
        "target": str(target),
        "image": image.VERSION,
        "compiler": backend.compiler,
        "needs": backend.needs(target),
        "signature": encoded(contents.signature),
    }
    yield "made for", json.dumps(made_for).encode()
    phases = zip(("", archive.FIRST), contents.phases, strict=False)
    parts = [(prefix, _parts(*each)) for prefix, each in phases][::-1]
    for part in range(2):
        for prefix, blocks in parts:
            yield from ((prefix + name, block) for name, block in blocks[part])


def _parts(executor: Executor, origin: Origin) -> tuple[_Blocks, _Blocks]:
    """What a load touches, in the order in which a call reads it; and the other weights."""
    keys = weight_keys(origin.model)
    description, weights = described(origin, keys), {key: x for x, key in keys.items()}
    # A weight that kernels read as it is stands once, for both parts.
    held = {key: key if key in weights else f"packed {n}" for n, key in enumerate(executor.held)}
    blocks: dict[str, bytes | Array] = {}
    codes = list({id(code): code for variants in executor.codes for code in variants}.values())
    position, programs = {id(code): n for n, code in enumerate(codes)}, []
    for n, code in enumerate(codes):
        objects = {f"code {n}.{m}": data for m, data in enumerate(code.objects)}
        programs.append((dataclasses.replace(code.program, source="", packer=""), tuple(objects)))
        blocks |= objects
    variants = tuple(tuple(position[id(code)] for code in each) for each in executor.codes)
    whole = image.Image(executor.blueprint, tuple(programs), variants, held)
    blocks["image"] = json.dumps(encoded(whole), separators=(",", ":")).encode()
    blocks |= {name: executor.held[key] for key, name in held.items()}
    blocks["model"] = json.dumps(description).encode()
    return blocks.items(), ((key, x.read()) for key, x in weights.items() if key not in held)

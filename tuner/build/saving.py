"""Writes a compiled model to one file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator

from registry.errors import ModelError
from registry.files import replacing
from tuner.backends.choice import backend_for
from tuner.build.origin import Origin, described, weight_keys
from tuner.runtime.encoding import encoded
from tuner.runtime.memory import Array
from tuner.serving import archive, image
from tuner.serving.executor import Executor


def save(path: object, executor: Executor, origin: Origin) -> None:
    """A file that is there is replaced whole, so processes that have loaded it go on."""
    destination = archive.path_of(path)
    try:
        with replacing(destination) as scratch:
            archive.write(scratch, _blocks(executor, origin))
    except OSError as error:
        raise ModelError(f"cannot write {str(destination)!r}: {error.strerror or error}") from None


def _blocks(executor: Executor, origin: Origin) -> Iterator[tuple[str, bytes | Array]]:
    """What a load touches comes first, and in the order in which a call reads it."""
    target, backend = executor.target, backend_for(executor.target)
    made_for = {
        "target": str(target),
        "image": image.VERSION,
        "compiler": backend.compiler,
        "needs": backend.needs(target),
    }
    yield "made for", json.dumps(made_for).encode()

    keys = weight_keys(origin.model)
    description, weights = described(origin, keys), {key: x for x, key in keys.items()}
    # A weight that kernels read as it is stands once, for both parts.
    held = {key: key if key in weights else f"packed {n}" for n, key in enumerate(executor.held)}
    codes = list({id(code): code for variants in executor.codes for code in variants}.values())
    position, programs = {id(code): n for n, code in enumerate(codes)}, []
    for n, code in enumerate(codes):
        objects = {f"code {n}.{m}": data for m, data in enumerate(code.objects)}
        programs.append((dataclasses.replace(code.program, source=""), tuple(objects)))
        yield from objects.items()
    variants = tuple(tuple(position[id(code)] for code in each) for each in executor.codes)
    whole = image.Image(executor.blueprint, tuple(programs), variants, held)
    yield "image", json.dumps(encoded(whole), separators=(",", ":")).encode()
    yield from ((name, executor.held[key]) for key, name in held.items())

    yield "model", json.dumps(description).encode()
    yield from ((key, x.read()) for key, x in weights.items() if key not in held)

"""Writes a compiled model to one file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import TypeAlias

from registry.errors import ModelError
from registry.files import replacing
from tuner.backends.choice import backend_for
from tuner.build.origin import Origin, described, weight_keys
from tuner.runtime.encoding import encoded
from tuner.runtime.memory import Array
from tuner.serving import archive, image
from tuner.serving.executor import Executor
from tuner.serving.phases import Signature

_Blocks: TypeAlias = Iterable[tuple[str, bytes | Array]]
_Contents: TypeAlias = tuple[Executor, Origin]


def save(
    path: object,
    main: _Contents,
    first: _Contents | None = None,
    signature: Signature | None = None,
) -> None:
    """A file that is there is replaced whole, so processes that have loaded it go on. A decoder of
    two phases has a `first` one and a `signature`."""
    destination = archive.path_of(path)
    try:
        with replacing(destination) as scratch:
            archive.write(scratch, _blocks(main, first, signature))
    except OSError as error:
        raise ModelError(f"cannot write {str(destination)!r}: {error.strerror or error}") from None


def _blocks(main: _Contents, first: _Contents | None, signature: Signature | None) -> _Blocks:
    """What a load touches comes first, and ends with the block "model"."""
    target, backend = main[0].target, backend_for(main[0].target)
    made_for = {
        "target": str(target),
        "image": image.VERSION,
        "compiler": backend.compiler,
        "needs": backend.needs(target),
        "signature": encoded(signature),
    }
    yield "made for", json.dumps(made_for).encode()
    parts = ({archive.FIRST: _parts(*first)} if first else {}) | {"": _parts(*main)}
    for part in range(2):
        for prefix, blocks in parts.items():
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
        programs.append((dataclasses.replace(code.program, source=""), tuple(objects)))
        blocks |= objects
    variants = tuple(tuple(position[id(code)] for code in each) for each in executor.codes)
    whole = image.Image(executor.blueprint, tuple(programs), variants, held)
    blocks["image"] = json.dumps(encoded(whole), separators=(",", ":")).encode()
    blocks |= {name: executor.held[key] for key, name in held.items()}
    blocks["model"] = json.dumps(description).encode()
    return blocks.items(), ((key, x.read()) for key, x in weights.items() if key not in held)

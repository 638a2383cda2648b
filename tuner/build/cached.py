"""A compiled model as data for the disk cache. Unlike a saved one, it cannot be rebuilt.

Large packed weights are files of their own, named by their content and layout, so that the models
of one set of weights share them there as they do in memory.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from registry.errors import ArgumentError, ModelError
from registry.target import Target, host
from tuner.backends.choice import backend_for
from tuner.build.compiled import CompiledModel
from tuner.build.packings import open_packings
from tuner.runtime import cache
from tuner.runtime.encoding import code_from_bytes, code_to_bytes, decoded, encoded
from tuner.runtime.memory import Array, aligned_zeros
from tuner.runtime.program import Code
from tuner.serving import archive, image
from tuner.serving.executor import Executor, Weights

DEFAULT_WEIGHT_MEGABYTES = 4096

_LEAST_FILE = 16 << 10  # Bytes. Smaller arrays stand in the model's own entry.


def stored(run: CompiledModel) -> dict[str, Any] | None:
    """JSON data for a model that was built with open `Packings`. None if its weights cannot be
    kept."""
    executor = run.executor
    large = {key: x for key, x in executor.shared.items() if x.nbytes >= _LEAST_FILE}
    try:
        if large and not _keep(large):
            return None
    except OSError:
        return None
    return {
        "target": str(executor.target),
        "blueprint": encoded(executor.blueprint),
        "codes": [[_text(code_to_bytes(_bare(x))) for x in each] for each in executor.codes],
        "contents": executor.contents,
        "small": {
            key: _text(x.tobytes()) for key, x in executor.shared.items() if key not in large
        },
        "large": list(large),
    }


def restored(data: dict[str, Any]) -> CompiledModel | None:
    """None if one of its weights is gone or damaged. The model refuses the sizes that only its
    graph could judge, such as those at which a tensor is empty."""
    packings = open_packings.get()
    assert packings is not None

    def array(key: str) -> Array:
        if (found := packings.arrays.get(key)) is not None:
            return found  # type: ignore[no-any-return]
        return (
            _aligned(base64.b64decode(data["small"][key])) if key in data["small"] else _read(key)
        )

    try:
        with ThreadPoolExecutor(host.threads()) as pool:
            arrays = dict(zip(data["large"], pool.map(array, data["large"]), strict=True))
    except (OSError, ModelError, KeyError):
        return None
    arrays |= {key: array(key) for key in data["small"]}
    packings.arrays.update(arrays)
    target = Target.parse(data["target"])
    executor = Executor(
        *(decoded(data["blueprint"], image.CLASSES), target, backend_for(target)),
        [[code_from_bytes(base64.b64decode(x)) for x in each] for each in data["codes"]],
        Weights(_lacking, {}, packings.arrays, data["contents"]),
        _lacking,
    )
    return CompiledModel(executor, _lacking, lambda _: None)


def _lacking(*_: object) -> NoReturn:
    raise ArgumentError("a model from the cache does not have its graph")


def _keep(arrays: dict[str, Array]) -> bool:
    """A file that is there is written again if it is damaged."""
    limit = cache.size_limit("TUNEBOOK_WEIGHT_CACHE_MB", DEFAULT_WEIGHT_MEGABYTES)
    if 2 * sum(x.nbytes for x in arrays.values()) > limit:
        return False
    for key, array in arrays.items():
        path = _path(key)
        with contextlib.suppress(ModelError, KeyError):
            if archive.Archive(path).is_sound(key):
                os.utime(path)
                continue
        with cache.draft_of(path) as draft:
            archive.write(draft, [(key, array)])
    cache.trim(path.parent, limit)
    return True


def _read(key: str) -> Array:
    block = archive.Archive(path := _path(key)).block(key)
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return block


def _path(key: str) -> Path:
    return cache.folder("weights") / cache.key("weight", key)


def _bare(code: Code) -> Code:
    return Code(dataclasses.replace(code.program, source=""), code.objects)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _aligned(data: bytes) -> Array:
    array = aligned_zeros((len(data),), "uint8")
    array[:] = np.frombuffer(data, np.uint8)
    return array

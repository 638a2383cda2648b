"""Opens a saved model: with its own machine code, or else rebuilt from its graph and traces.

The compiler is imported only where it is needed, since that takes longer than all the rest.
"""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from registry.target import Target, host
from tuner.backends.choice import backend_for
from tuner.build.compiled import CompiledModel
from tuner.build.phased import CompiledPhases
from tuner.runtime.encoding import decoded
from tuner.runtime.memory import Array
from tuner.runtime.program import Code, Sizes
from tuner.serving import image
from tuner.serving.archive import FIRST, Archive, path_of
from tuner.serving.executor import Executor, Weights
from tuner.serving.snapshot import Snapshot

if TYPE_CHECKING:
    from tuner.build.origin import Origin
    from tuner.build.special import SpecialCases
    from tuner.graph.tensors import Weight


class RebuildWarning(UserWarning):
    """A saved model's machine code is of no use here, so it is compiled again."""


def load(path: str | os.PathLike[str]) -> CompiledModel:
    """The model that `run.save` or `tunebook compile` wrote.

    The file holds machine code: trust it as you would a shared library.
    """
    host.require_linux()
    parts = [(x, x.json("made for")) for x in Archive(path_of(path)).by_target()]
    archive, made_for = max(parts, key=lambda part: _fitness(part[1]) if parts[1:] else ())
    # After the model come only weights that no kernel reads as they are.
    snapshot = Snapshot(archive, archive.names[: archive.names.index("model") + 1])
    target = Target.parse(made_for["target"])
    backend = backend_for(target)
    if lacking := backend.lacks(target, made_for["needs"]):
        cause = f"it was compiled for '{target}', and this machine lacks {', '.join(lacking)}"
    elif (made_for["image"], made_for["compiler"]) != (image.VERSION, backend.compiler):
        cause = "another release of tunebook compiled it"
    elif (blocks := snapshot.blocks()) is None:
        cause = "its machine code or packed weights are damaged"  # Or else rebuilding says what is.
    else:
        return _whole(made_for, functools.partial(_mapped, archive, blocks, target))
    here = Target.parse(target.kind) if lacking else target
    rebuilt: Callable[[str], CompiledModel] = functools.partial(_rebuilt, archive, target, here)
    if made_for.get("signature"):
        from tuner.build.packings import Packings

        rebuilt = functools.partial(Packings().around, rebuilt)
    run = _whole(made_for, rebuilt)
    warnings.warn(
        f"{os.fspath(path)!r} has been rebuilt, since {cause}. Save it again to start quickly.",
        RebuildWarning,
        stacklevel=2,
    )
    return run


def _fitness(made_for: Mapping[str, Any]) -> tuple[int, ...]:
    """The best runs here, is for this very CPU, and has the most instructions and the nearest
    thread count."""
    target = Target.parse(made_for["target"])
    runs = not backend_for(target).lacks(target, made_for["needs"])
    threads = -abs(target.threads - host.threads())
    return runs, target.is_host, len(made_for["needs"]), threads


def _whole(made_for: Mapping[str, Any], phase: Callable[[str], CompiledModel]) -> CompiledModel:
    """`phase` makes a model of the blocks whose names have a prefix."""
    if (signature := decoded(made_for.get("signature"), image.CLASSES)) is None:
        return phase("")
    later = phase("")
    return cast("CompiledModel", CompiledPhases(phase(FIRST), later, signature))


def _mapped(
    archive: Archive, mapped: Mapping[str, Array], target: Target, prefix: str
) -> CompiledModel:
    blocks = {name.removeprefix(prefix): x for name, x in mapped.items() if name.startswith(prefix)}
    whole: image.Image = decoded(json.loads(blocks["image"].tobytes()), image.CLASSES)
    codes = [
        Code(program, tuple(blocks[name].tobytes() for name in objects))
        for program, objects in whole.programs
    ]
    held = {key: blocks[name] for key, name in whole.held.items()}

    @functools.cache
    def origin() -> Origin:
        from tuner.build.origin import origin_from

        def block(name: str) -> Array:
            return blocks[name] if name in blocks else archive.block(prefix + name)

        return origin_from(json.loads(blocks["model"].tobytes()), target, block)

    @functools.cache
    def weights() -> dict[str, Weight]:
        from tuner.build.origin import weight_keys

        return {key: x for x, key in weight_keys(origin().model).items()}

    def read(key: str) -> Array:
        return weights()[key].read()

    def require_defined(sizes: Sizes) -> None:
        from tuner.build.origin import require_layers_defined

        require_layers_defined(origin().model, sizes)

    @functools.cache
    def special_cases() -> SpecialCases[CompiledModel]:
        from tuner.build.build import build
        from tuner.build.special import SpecialCases

        return SpecialCases(origin().model, functools.partial(build, target=target))

    variants, device = [[codes[n] for n in each] for each in whole.variants], backend_for(target)
    executor = Executor(
        whole.blueprint, target, device, variants, Weights(read, held), require_defined
    )
    return CompiledModel(executor, origin, lambda shapes: special_cases().find(shapes))


def _rebuilt(archive: Archive, saved: Target, target: Target, prefix: str) -> CompiledModel:
    """Tiles that were chosen for other vectors would spill or idle, so they are chosen anew."""
    from tuner.build.build import build
    from tuner.build.origin import origin_from

    alike = (saved.vector_bytes, saved.registers) == (target.vector_bytes, target.registers)
    data = archive.json(prefix + "model")
    origin = origin_from(data, target, lambda name: archive.block(prefix + name), traces=alike)
    return build(origin.model, target, origin.selections, origin.plan)

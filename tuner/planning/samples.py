"""A user's samples: checked, and split into those that calibrate and those that judge."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from registry.errors import ArgumentError
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.build.arena import arguments_of, requirements_of
from tuner.graph.model import Model
from tuner.graph.phases import PhasedModel
from tuner.graph.sizes import dims_in
from tuner.runtime.memory import Array
from tuner.serving.inputs import checked_inputs, read_sizes, require_met

LEAST, MOST = 3, 10_000
_MOST_SEEN, _MOST_HELD_OUT = 16, 32
_FAR = 4  # Samples with so many times as many elements are tuned for apart.

Feeds: TypeAlias = Mapping[str, Array]


class Sample(NamedTuple):
    """`sizes` are those of its dimensions."""

    name: str
    feeds: Feeds
    sizes: Mapping[str, int]

    @property
    def elements(self) -> int:
        return sum(x.size for x in self.feeds.values())


class Samples(NamedTuple):
    """No two are equal. `digest` tells whether a stored search had the same ones."""

    seen: list[Sample]
    held_out: list[Sample]
    digest: str

    @property
    def usual(self) -> list[Sample]:
        """The one of the middle size, and the smallest and the largest if they are far from it."""
        by_size = sorted([*self.seen, *self.held_out], key=lambda x: x.elements)
        least, middle, most = by_size[0], by_size[len(by_size) // 2], by_size[-1]
        ends = (
            (least, middle.elements / max(least.elements, 1)),
            (most, most.elements / max(middle.elements, 1)),
        )
        return [middle, *(x for x, ratio in ends if ratio >= _FAR)]


def least_for(max_error: float | None) -> int:
    """Without a budget, samples only give sizes."""
    return 1 if max_error is None else LEAST


def checked_samples(
    model: Model, given: object, least: int = LEAST, names: Sequence[str] = ()
) -> Samples:
    """Every third calibrates. Of very many, only some are used."""
    if isinstance(given, Mapping | str | bytes) or not isinstance(given, Iterable):
        example = ", ".join(f"{name!r}: array" for name in model.inputs)
        raise ArgumentError(
            f"samples is a list of inputs by name, as in [{{{example}}}, ...], "
            f"not a {type(given).__name__}"
        )
    if len(listed := list(itertools.islice(given, MOST + 1))) > MOST:
        raise ArgumentError(f"there are over {MOST:,} samples: a few dozen are enough")
    checked = (
        _checked(model, names[n] if names else f"sample {n}", x) for n, x in enumerate(listed)
    )
    distinct = {_digest(sample.feeds): sample for sample in checked}
    if len(distinct) < least:
        repeats = f" among these {len(listed)}, which repeat" * (len(listed) > len(distinct))
        raise ArgumentError(
            f"too few samples: {len(distinct)}{repeats}. Give at least {least}"
            + (
                ", since some calibrate a plan and others judge it. A dozen or more are better. "
                "A sample is the inputs of one call, however large its batch"
            )
            * (least > 1)
        )
    # In the order of their digests, so that the order in which they are given changes nothing.
    samples = [distinct[x] for x in sorted(distinct)]
    digest = hashlib.sha256(b"".join(sorted(distinct))).hexdigest()[:16]
    held_out = [x for n, x in enumerate(samples) if n % 3]
    return Samples(samples[::3][:_MOST_SEEN], held_out[:_MOST_HELD_OUT], digest)


def samples_by_phase(
    model: Model, given: object, least: int, names: Sequence[str] = ()
) -> dict[Model, Samples]:
    """Each sample of a decoder is for one of its phases. A phase without any is left out."""
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | str | bytes)
    if not (isinstance(model, PhasedModel) and is_list):
        return {model: checked_samples(model, given, least, names)}
    feeds: dict[Model, dict[str, object]] = defaultdict(dict)
    for n, each in enumerate(itertools.islice(cast("Iterable[object]", given), MOST + 1)):
        phase = model.later if model.signature.is_later(each) else model.first
        own = model.signature.inputs_for(phase.inputs, each)
        feeds[phase][names[n] if names else f"sample {n}"] = own
    lists = (feeds or {model.later: {}}).items()
    return {phase: checked_samples(phase, x.values(), least, list(x)) for phase, x in lists}


def _checked(model: Model, label: str, feeds: object) -> Sample:
    arguments, host = arguments_of(model.inputs), backend_for(Target.parse("cpu"))
    try:
        operands = checked_inputs({x.name: x for x in arguments}, feeds, host)
        arrays = {name: np.asarray(x) for name, x in operands.items()}
        sizes = read_sizes(arguments, tuple(x.shape for x in arrays.values()))
        require_met(
            [x for x in requirements_of(model) if dims_in([x.small, x.large]) <= sizes.keys()],
            sizes,
        )
        for name in (name for name, x in arrays.items() if (x != x).any()):
            raise ArgumentError(f"input {name!r} has a NaN")
    except ArgumentError as error:
        raise ArgumentError(f"{label}: {error}") from None
    return Sample(label, arrays, sizes)


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha256(repr([x.shape for x in feeds.values()]).encode())
    for x in feeds.values():
        digest.update(x.reshape(-1).view(np.uint8).data)
    return digest.digest()

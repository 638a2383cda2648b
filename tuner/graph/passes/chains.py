"""Makes one layer of a chain, so that a schedule can keep what passes along it in the cache.

A plan fuses a chain only if what passes along it overflows the cores' own caches, and only if the
whole model is then measured to be faster.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from registry.errors import WorkloadError
from registry.workload import Tensor, Workload
from registry.workload.keys import digest
from tuner.graph.model import Layer, Model
from tuner.graph.tensors import extract, ordered, storage

Chain: TypeAlias = tuple[Layer, ...]

_LONGEST = 3


def chains_of(model: Model) -> list[Chain]:
    """Runs of layers that reduce, each of which is the only reader of the one before. A routine has
    the layers by their positions, so a model with one has no chains."""
    if model.wiring.routine:
        return []
    sources = (x for layer in model.layers for x in layer.arguments)
    reads = Counter(map(storage, (*sources, *model.wiring.outputs.values())))
    reducing = [layer for layer in model.layers if layer.workload.anchor.reducer]
    readers = {x: layer for layer in reducing for x in layer.arguments if reads[x] == 1}

    def starting_at(layer: Layer) -> Iterator[Chain]:
        chain: Chain = (layer,)
        while len(chain) < _LONGEST and chain[-1].result in readers:
            yield (chain := (*chain, readers[chain[-1].result]))

    return [chain for layer in reducing for chain in starting_at(layer)]


def chain_key(chain: Chain) -> str:
    """Equal for chains of the same workloads, in any model."""
    return digest(" ".join(layer.workload.hash for layer in chain))[:16]


def fused(model: Model, keys: Collection[str]) -> Model:
    """Of chains that overlap, the earlier is taken."""
    replaced: dict[int, list[Layer]] = {}
    for chain in chains_of(model) if keys else ():
        if chain_key(chain) in keys and not any(id(x) in replaced for x in chain):
            with contextlib.suppress(WorkloadError):  # It is more than a workload may hold.
                replaced |= {id(x): [] for x in chain} | {id(chain[-1]): [_merged(chain, model)]}
    layers = (new for layer in model.layers for new in replaced.get(id(layer), [layer]))
    return replace(model, layers=tuple(layers), source=None) if replaced else model


def _merged(chain: Chain, model: Model) -> Layer:
    workload, sources = extract([stage for layer in chain for stage in _stages(layer)])
    sizes, name = model.wiring.sizes, "+".join(layer.name for layer in chain)
    own = workload.bind(**{dim: sizes[dim] for dim in workload.dims if dim in sizes})
    named = Workload(own.inputs, own.outputs, f"{chain[0].workload.name}+{len(chain) - 1}"[:200])
    return Layer(name, named, tuple(sources), chain[-1].result)


def _stages(layer: Layer) -> Sequence[Tensor]:
    return ordered([layer.result], lambda x: [p for p in x.producers if p not in layer.sources])

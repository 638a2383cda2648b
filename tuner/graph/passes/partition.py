"""Cuts a graph of stages into groups, each of which becomes a kernel with one output.

A stage's *origin* is the last reduction that it depends on. A convolution, a pool or a product
with weights takes the stages of its own origin, which the compiler puts in its write-back. Other
reductions share leading axes with their neighbours and are computed block by block, so any run of
them is one group: a normalisation, or attention with its mask. A scan's result counts as one stage,
which reads all that its step reads.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from registry.workload import Tensor
from registry.workload.scalar.dtypes import is_float
from registry.workload.tensor import step_of
from tuner.graph.patterns import Pattern, pattern_of, widens
from tuner.graph.tensors import Alias, producers_first, storage

# Each starts a kernel, and shares it with no other origin.
_ALONE = (
    Pattern.WINDOW,
    Pattern.MATRIX_PRODUCT,
    Pattern.JOIN,
    Pattern.RESAMPLE,
    Pattern.SEQUENTIAL,
)
_MOST_STAGES = 48
_MOST_READS = 256  # With the stages, within what a workload may hold.


def partition(outputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """The groups in an order in which they can run. Each ends with its output."""
    tensors = [tensor for tensor in producers_first(outputs) if not tensor.states]
    stages = [tensor for tensor in tensors if tensor.body is not None]
    stored = {storage(tensor) for tensor in tensors if isinstance(tensor, Alias)}
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for stage in stages:
        for producer in _sources(stage):
            readers[producer].append(stage)
    patterns = {tensor: pattern_of(tensor) for tensor in tensors}
    origins = _origins(patterns)

    roots: dict[Tensor, Tensor] = {}
    sizes: Counter[Tensor] = Counter()
    reads: Counter[Tensor] = Counter()

    def host(stage: Tensor) -> Tensor | None:
        """The group of all its readers, if there is one and it has room."""
        found = {roots[reader] for reader in readers[stage]}
        root = found.pop() if len(found) == 1 and stage not in stored else None
        if root and reads[root] + len(stage.producers) + reads[stage] > _MOST_READS:
            return None
        is_copy = patterns[stage] is Pattern.COPY
        return root if root and (sizes[root] < _MOST_STAGES or is_copy) else None

    def belongs(stage: Tensor, root: Tensor) -> bool:
        origin, wanted = origins[stage], origins[root]
        if patterns[stage] is Pattern.COPY or origin is wanted:
            return True
        # What is narrow is stored, and the sums of a product's blocks are never.
        in_blocks = stage.reducer and stage.dtype == "int32" and readers[stage][0].reducer
        if (origin and widens(stage)) or (in_blocks and patterns[stage] in _ALONE):
            return True
        if origin is None:
            # A mask made from integers stays apart: made-up integers would overflow it in tuning.
            return wanted is None or patterns[wanted] is not Pattern.BATCHED_PRODUCT
        return wanted is not None and not (patterns[origin] in _ALONE or patterns[wanted] in _ALONE)

    def is_light(stage: Tensor) -> bool:
        plain = not stage.reducer and patterns[stage] not in _ALONE
        return plain and all(is_float(producer.dtype) for producer in stage.producers)

    for stage in reversed(stages):
        root = host(stage)
        roots[stage] = root if root and belongs(stage, root) else stage
        sizes[roots[stage]] += 1
        reads[roots[stage]] += len(stage.producers)

    # What could not join a reduction before it is better computed by its reader than on its own.
    for root, members in reversed(_groups(stages, roots).items()):
        if (reader := host(root)) and all(map(is_light, members)):
            roots.update(dict.fromkeys(members, reader))
            sizes[reader] += len(members)
            reads[reader] += reads[root]
    groups = _groups(stages, roots).values()
    return [
        list(dict.fromkeys(x for stage in group for x in _with_step(stage))) for group in groups
    ]


def _with_step(stage: Tensor) -> list[Tensor]:
    return [*step_of(stage), stage]


def _sources(stage: Tensor) -> list[Tensor]:
    read = (x for each in _with_step(stage) for x in each.producers if not x.states)
    return list(dict.fromkeys(read))


def _groups(stages: Sequence[Tensor], roots: dict[Tensor, Tensor]) -> dict[Tensor, list[Tensor]]:
    groups: dict[Tensor, list[Tensor]] = {stage: [] for stage in stages if roots[stage] is stage}
    for stage in stages:
        groups[roots[stage]].append(stage)
    return groups


def _origins(patterns: Mapping[Tensor, Pattern]) -> dict[Tensor, Tensor | None]:
    origins: dict[Tensor, Tensor | None] = {}
    depths: dict[Tensor, int] = {}
    for tensor, pattern in patterns.items():
        reads = (tensor.of,) if isinstance(tensor, Alias) else _sources(tensor)
        depths[tensor] = 1 + max((depths[read] for read in reads), default=0)
        before = [origin for read in _sources(tensor) if (origin := origins[read])]
        own = tensor.reducer or pattern in _ALONE
        origins[tensor] = tensor if own else max(before, key=depths.__getitem__, default=None)
    return origins

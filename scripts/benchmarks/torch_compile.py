"""Three networks through `torch.compile`, against Inductor and eager PyTorch.

Both compilers run with their defaults, and with frozen weights. The frozen ones' first calls are
timed, with empty caches. BERT has a dynamic length, and runs twelve random ones.
"""

from __future__ import annotations

import os
import tempfile
import timeit
from collections.abc import Sequence
from functools import partial

import torch

import tuner
from registry import Registry, dispatch
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import BERT, VIT, modules
from scripts.benchmarks.catalogue.files import FirstOutput
from scripts.benchmarks.harness import Count, Db, Names, Seconds
from scripts.benchmarks.peers import inductor

NETWORKS = {
    "resnet18": modules.resnet18,
    "vit": modules.from_transformers("AutoModel", VIT),
    "bert": modules.from_transformers("AutoModel", BERT),
}
_TUNED_LENGTHS = (29, 107, 223)


def main(
    only: Names = tuple(NETWORKS), seconds: Seconds = 60, db: Db = ":memory:", rounds: Count = 7
) -> None:
    with Registry(db) as records, tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEBOOK_CACHE_DIR"] = f"{folder}/ours"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/theirs"
        for name, make in harness.chosen(only, NETWORKS).items():
            _race(name, FirstOutput(make()).eval(), records, seconds, rounds)


@torch.no_grad()
def _race(name: str, module: torch.nn.Module, db: Registry, seconds: float, rounds: int) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()
    stream = examples = [torch.randn(1, 3, 224, 224)]
    if name == "bert":
        stream, examples = _texts(torch.randint(8, 257, (12,))), _texts(_TUNED_LENGTHS)
    ours = {
        "frozen": torch.compile(module, backend="tunebook", options={"freeze": True}),
        "default": torch.compile(module, backend="tunebook"),
    }
    peers = inductor.rivals(module)
    first = {}
    for who, engine in ours.items():
        with dispatch(db) as block:
            first[who], *_ = [timeit.timeit(partial(engine, x), number=1) for x in examples]
        if seconds:
            tuner.tune(block, db, seconds=seconds, seed=0)
            with dispatch(db):
                engine(stream[0])
    theirs = timeit.timeit(partial(peers["frozen Inductor"], stream[0]), number=1)
    harness.require_same({who: list(map(x, stream)) for who, x in (ours | peers).items()}, "eager")
    times = harness.timed(ours | peers, stream, rounds, 0.3)
    for own in ours:
        harness.report(f"{name}, {own}", {own: times[own]} | times)
    print(f"  first call: {first['frozen']:.1f} s, and Inductor's {theirs:.1f} s", flush=True)


def _texts(lengths: Sequence[int]) -> list[torch.Tensor]:
    texts = [torch.randint(1000, 30000, (1, n)) for n in lengths]
    for text in texts:
        torch._dynamo.mark_dynamic(text, 1)
    return texts

"""torchvision's Mask R-CNN, whole and with random weights, against eager PyTorch and Inductor.

torchvision does not import beside PyTorch's CPU wheel. Run this as a module, in an environment that
has both from conda-forge, and tunebook: python -m scripts.benchmarks.detection
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config

import tuner
from registry import dispatch
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.output import duration
from tuner.reference.compare import mismatch

_TUNED_COUNTS = (7, 31, 97)
# PyTorch makes a graph for each count that it meets in a Python loop, until it has eight.
_EDGE_COUNTS = (0, 1, 2, 3, 4, 5, 6)
_RACED_COUNTS = (0, 1, 12, 45, 100)


def network(size: int) -> Any:
    """Its batch norms get the statistics of some images, or else every score would be 0 or 1."""
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    torch.manual_seed(0)
    module = maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, min_size=size, box_detections_per_img=101
    )
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1
    module.backbone(module.transform.normalize(torch.rand(2, 3, 256, 256)))
    return module.eval()


def _detect(call: Callable[..., Any], module: Any, cases: Sequence[tuple[Any, float]]) -> list[Any]:
    """Scores stay tensors, so that a new threshold is no new constant of the graph."""
    found = []
    for image, threshold in cases:
        module.roi_heads.score_thresh.fill_(threshold)
        (result,) = call([image])
        found += [result[key].numpy() for key in ("boxes", "labels", "scores", "masks")]
    return found


def _cases(
    module: Any, counts: Sequence[int], size: int, gap: float = 0
) -> list[tuple[Any, float]]:
    """Images, each with a threshold that leaves that many detections. The scores on either side of
    it are at least `gap` apart, so that no rounding decides the count."""
    cases: list[tuple[Any, float]] = []
    while len(cases) < len(counts):
        image, count = torch.rand(3, size, size * 4 // 3), counts[len(cases)]
        above, below = [1, *_detect(module, module, [(image, 0.012)])[2].tolist()][
            count : count + 2
        ]
        if above - below >= gap:
            cases.append((image, (above + below) / 2))
    return cases


def difference(ours: list[Any], theirs: list[Any]) -> str | None:
    """Scores that differ only by rounding come in either order, so detections are paired by box and
    label. Random weights give a mask logits in the hundreds, and its sigmoid their rounding.
    A mask is pasted at whole pixels, so a few of them may lie one pixel apart."""
    if len(ours[0]) != len(theirs[0]):
        return f"{len(ours[0])} instead of {len(theirs[0])}"
    distances = abs(theirs[0][:, None] - ours[0]).sum(-1) + abs(theirs[1][:, None] - ours[1])
    order = [row.argmin() for row in distances]
    paired = [array[order] for array in ours]
    covered = [[(x > 0).any(axis) for axis in (2, 3)] for x in (paired[3], theirs[3])]
    rows, columns = ((a == b).all((1, 2)) for a, b in zip(*covered, strict=True))
    if (~(placed := rows & columns)).sum() > len(placed) / 10:
        return f"only {placed.sum()} of {len(placed)} masks lie in the same place"
    return (
        mismatch(ours[2:3], theirs[2:3], 1e-3)
        or mismatch(paired[:3], theirs[:3], 1e-3)
        or mismatch(paired[3][placed], theirs[3][placed], 2e-2)
    )


@torch.no_grad()
def main() -> None:
    args = _arguments()
    print(describe_machine("torch", "torchvision"))
    module = network(args.size)
    module.roi_heads.score_thresh = torch.zeros(())
    warm, edges = (_cases(module, each, args.size) for each in (_TUNED_COUNTS, _EDGE_COUNTS))
    raced = _cases(module, _RACED_COUNTS, args.size, gap=4e-5)
    engines = {
        "tunebook": torch.compile(
            module, backend="tunebook", options={"freeze": True}, isolate_recompiles=True
        ),
        "eager": module,
    }
    with registry_in_scratch(args) as (db, _):
        start = time.monotonic()
        with dispatch(db):
            _detect(engines["tunebook"], module, warm + edges)
        print(f"The warm-up took {time.monotonic() - start:.0f} s", flush=True)
        with dispatch(db) as block:
            _detect(engines["tunebook"], module, warm)
        if args.seconds:
            tuner.tune(block, db, seconds=args.seconds, seed=0)
        with dispatch(db) as block:
            _detect(engines["tunebook"], module, warm + edges)
    print("Schedules:", dict(Counter(answer.kind for answer in block.resolutions)))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    results = {who: _detect(call, module, raced) for who, call in engines.items()}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    for start in range(0, len(results["eager"]), 4):
        if fault := difference(*(found[start : start + 4] for found in results.values())):
            raise SystemExit(f"error: the detections differ from PyTorch's: {fault}")
    print(f"The same detections: {[len(x) for x in results['tunebook'][::4]]}")
    print(f"Graphs compiled after the warm-up: {graphs}", flush=True)

    def race_with(who: str, peer: Callable[..., Any]) -> None:
        pair = {"tunebook": engines["tunebook"], who: peer}
        calls = {name: functools.partial(_detect, x, module, raced) for name, x in pair.items()}
        ours, theirs = race(calls, rounds=args.rounds).values()
        each = duration(statistics.median(ours) / len(raced))
        print(f"An image: {each}, {speedup(ours, theirs):.2f}× {who}", flush=True)

    race_with("eager", module)
    if not args.no_inductor:
        with torch._inductor.config.patch(freezing=True):
            inductor = torch.compile(module, isolate_recompiles=True)
            _detect(inductor, module, warm + edges + raced)
            race_with("Inductor", inductor)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts.benchmarks.detection", description=__doc__)
    add_tuning_options(parser, seconds=180, rounds=3)
    parser.add_argument("--size", type=int, default=800, help="an image's height")
    parser.add_argument("--no-inductor", action="store_true", help="it compiles for minutes")
    return parser.parse_args()


if __name__ == "__main__":
    main()

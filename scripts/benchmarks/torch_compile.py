"""Three networks through `torch.compile`, against Inductor and our own ONNX front end.

Both compilers run with their defaults, and with frozen weights.

First calls are timed with empty caches. BERT has a dynamic length, and runs twelve random ones.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import tuner
from registry import Registry, dispatch
from scripts.benchmarks import models_networks as networks
from scripts.benchmarks.options import add_model_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.cli.commands.bench_model import layer_rows, print_layers
from tuner.cli.output import duration

_TUNED_LENGTHS = (29, 107, 223)


class _FirstResult(torch.nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.inner = AutoModel.from_pretrained(name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x)[0]


def _images() -> list[torch.Tensor]:
    return [torch.randn(1, 3, 224, 224)]


def _texts(lengths: Sequence[int] = ()) -> list[torch.Tensor]:
    texts = [torch.randint(1000, 30000, (1, n)) for n in lengths or torch.randint(8, 257, (12,))]
    for text in texts:
        torch._dynamo.mark_dynamic(text, 1)
    return texts


NETWORKS: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[], list[torch.Tensor]]]] = {
    "resnet18": (networks.resnet18, _images),
    "vit": (functools.partial(_FirstResult, "google/vit-base-patch16-224"), _images),
    "bert": (functools.partial(_FirstResult, "google-bert/bert-base-uncased"), _texts),
}


def main() -> None:
    args = _arguments()
    print(describe_machine("torch", "transformers"))
    with registry_in_scratch(args) as (db, folder):
        os.environ["TUNEBOOK_CACHE_DIR"] = f"{folder}/ours"
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{folder}/theirs")
        gains = [_race(name, db, args) for name in args.networks or NETWORKS]
    usual, frozen = map(statistics.geometric_mean, zip(*gains, strict=True))
    print(f"Geometric mean: {usual:.2f}× Inductor; with both frozen, {frozen:.2f}×")


@torch.no_grad()
def _race(name: str, db: Registry, args: argparse.Namespace) -> tuple[float, float]:
    torch.manual_seed(0)
    torch.compiler.reset()
    make, inputs = NETWORKS[name]
    module, stream = make().eval(), inputs()
    path = networks.cached(f"{name}_module", functools.partial(_export, module, stream))
    engines = {
        "default": torch.compile(module, backend="tunebook"),
        "frozen": torch.compile(module, backend="tunebook", options={"freeze": True}),
        "Inductor": torch.compile(module),
        "frozen Inductor": _frozen_inductor(module),
    }
    first, examples = {}, stream if len(stream) == 1 else _texts(_TUNED_LENGTHS)
    for who in ("default", "frozen"):
        with dispatch(db) as block:
            first[who], *_ = [_seconds(engines[who], x) for x in examples]
        if args.seconds:
            tuner.tune(block, db, seconds=args.seconds, seed=0)
            with dispatch(db):
                engines[who](stream[0])
    first["Inductor"] = _seconds(engines["Inductor"], stream[0])
    with dispatch(db) as block:
        run = tuner.compile(tuner.load_onnx(path))
    engines |= {"eager": module, "our ONNX": lambda x: run({"x": x.numpy()})["y"]}
    calls = {who: functools.partial(_results, call, stream) for who, call in engines.items()}
    require_same({who: call() for who, call in calls.items()}, "eager")
    times = race(calls, rounds=args.rounds, turn=0.3)
    for own in ("default", "frozen"):
        gains = (f"{speedup(times[own], times[who]):.2f}× {who}" for who in times if who != own)
        seconds = statistics.median(times[own]) / len(stream)
        print(f"{name}, {own}: {duration(seconds)}, {', '.join(gains)}")
    kinds = Counter(answer.kind for answer in block.resolutions)
    print(
        f"First calls: {', '.join(f'{who} {n:.1f} s' for who, n in first.items())}. "
        f"The ONNX file's schedules: {', '.join(f'{n} {kind}' for kind, n in kinds.items())}",
        flush=True,
    )
    if args.layers:
        print_layers(layer_rows(run, {"x": stream[0].numpy()}, args.rounds))
    return (
        speedup(times["default"], times["Inductor"]),
        speedup(times["frozen"], times["frozen Inductor"]),
    )


def _frozen_inductor(module: torch.nn.Module) -> Callable[[Any], Any]:
    """Dynamo reads the setting too, so an option is not enough. The function keeps its graph apart
    from that of the other Inductor."""
    import torch._inductor.config

    return torch._inductor.config.patch(freezing=True)(torch.compile(lambda x: module(x)))


def _export(module: torch.nn.Module, stream: Sequence[torch.Tensor], path: Path) -> None:
    shapes = ({1: "length"},) if len(stream) > 1 else None
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        module, (stream[0].clone(),), path, dynamic_shapes=shapes, verbose=False, **names
    )


def _results(call: Callable[[Any], Any], stream: Sequence[torch.Tensor]) -> list[Any]:
    return [torch.as_tensor(call(x)).numpy() for x in stream]


def _seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench torch_compile", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=NETWORKS)
    add_model_options(parser, seconds=180)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""Three networks through `torch.compile`, against frozen Inductor and our own ONNX front end.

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
    print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}× Inductor")


@torch.no_grad()
def _race(name: str, db: Registry, args: argparse.Namespace) -> float:
    import torch._inductor.config

    torch.manual_seed(0)
    make, inputs = NETWORKS[name]
    module, stream = make().eval(), inputs()
    path = networks.cached(f"{name}_module", functools.partial(_export, module, stream))
    ours = torch.compile(module, backend="tunebook")
    with dispatch(db) as block:
        first = [_seconds(ours, stream[0] if len(stream) == 1 else _texts(_TUNED_LENGTHS)[0])]
        for x in _texts(_TUNED_LENGTHS) if len(stream) > 1 else ():
            ours(x)
    with torch._inductor.config.patch(freezing=True):
        theirs = torch.compile(module)
        first.append(_seconds(theirs, stream[0]))
        if args.seconds:
            tuner.tune(block, db, seconds=args.seconds, seed=0)
        with dispatch(db):
            ours(stream[0])
        with dispatch(db) as block:
            run = tuner.compile(tuner.load_onnx(path))
        engines = {
            "tunebook": ours,
            "Inductor": theirs,
            "eager": module,
            "our ONNX": lambda x: run({"x": x.numpy()})["y"],
        }
        calls = {who: functools.partial(_results, call, stream) for who, call in engines.items()}
        require_same({who: call() for who, call in calls.items()}, "eager")
        times = race(calls, rounds=args.rounds, turn=0.3)
    own = times.pop("tunebook")
    gains = {who: speedup(own, turns) for who, turns in times.items()}
    kinds = Counter(answer.kind for answer in block.resolutions)
    print(
        f"{name}: {duration(statistics.median(own) / len(stream))}, "
        + ", ".join(f"{gain:.2f}× {who}" for who, gain in gains.items())
        + f". First call {first[0]:.1f} s, Inductor's {first[1]:.1f} s. "
        + f"The ONNX file's schedules: {', '.join(f'{n} {kind}' for kind, n in kinds.items())}",
        flush=True,
    )
    if args.layers:
        print_layers(layer_rows(run, {"x": stream[0].numpy()}, args.rounds))
    return gains["Inductor"]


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

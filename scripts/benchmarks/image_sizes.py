"""Networks at random heights and widths, untuned, against ONNX Runtime and OpenVINO in float32.

Then single sizes race the model that is compiled for that size alone.
DETR has its published shapes and random weights, since its checkpoint needs torchvision.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
import torch

import tuner
from registry import Target
from scripts.benchmarks import models_networks as networks, quantized_files as files
from scripts.benchmarks.peers import openvino
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.cli.commands.bench_model import layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration


class _Detr(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        super().__init__()
        torch.manual_seed(0)
        config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
        self.inner = DetrForObjectDetection(config)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.inner(image)
        return result.logits, result.pred_boxes


def _file(name: str) -> Path:
    def export(path: Path) -> None:
        module = _Detr() if name == "detr" else networks.resnet18()
        options = {"external_data": False, "verbose": False, "input_names": ["image"]}
        example, shapes = (torch.zeros(1, 3, 250, 300),), ({2: "height", 3: "width"},)
        torch.onnx.export(module.eval(), example, path, dynamic_shapes=shapes, **options)

    return networks.cached(f"{name}-any-size", export)


def main() -> None:
    args, threads = _arguments(), Target.host().threads
    print(describe_machine("onnxruntime", "openvino"))
    sides = np.random.default_rng(args.seed).integers(*args.sides, (args.images, 2), endpoint=True)
    large = np.tile(files.images(1, seed=2), [1, 1, *[args.sides[1] // 224 + 1] * 2])
    stream = [{"image": large[..., :h, :w].copy()} for h, w in sides]
    for name in args.networks or ("resnet18", "detr"):
        run = tuner.compile(tuner.load_onnx(path := _file(name)))
        engines = {
            "tunebook": lambda feeds, run=run: list(run(feeds).values()),
            "ONNX Runtime": functools.partial(onnx_runtime(path, threads).run, None),
            "OpenVINO": openvino.compiled(path, threads),
        }
        calls = {
            who: lambda x=x: [y for feeds in stream for y in x(feeds)] for who, x in engines.items()
        }
        require_same({who: call() for who, call in calls.items()}, "ONNX Runtime")
        times = race(calls, rounds=args.rounds)
        ours = times.pop("tunebook")
        gains = ", ".join(f"{speedup(ours, theirs):.2f}× {who}" for who, theirs in times.items())
        print(f"{name}: {duration(statistics.median(ours) / len(stream))}, {gains}", flush=True)
        for feeds, (h, w) in zip(stream[: args.singles], sides.tolist(), strict=False):
            fixed = tuner.compile(tuner.load_onnx(path, {"height": h, "width": w}))
            pair = {who: functools.partial(x, feeds) for who, x in (("any", run), ("one", fixed))}
            print(f"  {h} × {w}: {speedup(*race(pair, rounds=args.rounds).values()):.2f}× fixed")
        if args.layers:
            print_layers(layer_rows(run, stream[0], args.rounds))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench image_sizes", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=("resnet18", "detr"))
    parser.add_argument("--sides", type=int, nargs=2, default=[160, 512], help="least and most")
    parser.add_argument("--images", type=int, default=6)
    parser.add_argument("--singles", type=int, default=2, help="sizes to compile alone")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", action="store_true", help="print each layer's time")
    return parser.parse_args()


if __name__ == "__main__":
    main()

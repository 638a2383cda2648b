"""Six public networks that had no part in designing the compiler, exported as users do it.

Those whose checkpoints are not named have their published shapes and random weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.benchmarks import quantized_files as files
from scripts.benchmarks.models_networks import cached
from scripts.benchmarks.networks import Feeds, Network, pictures


class _FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.inner(*inputs)[0]


def transformers_module(kind: str, checkpoint: str = "", **settings: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    architecture = getattr(transformers, kind)
    if checkpoint:
        return architecture.from_pretrained(checkpoint, **settings)
    module = architecture(architecture.config_class(**settings))
    norms = [part for part in module.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:  # Without the statistics of some images, the values would fade away.
        norm.reset_parameters()
        norm.momentum = 1
    if norms:
        module(torch.from_numpy(files.images(4, seed=0)))
    return module


def exported_network(
    name: str,
    module: Callable[[], torch.nn.Module],
    stream: Callable[[], list[Feeds]],
    samples: Mapping[str, list[int]] | None = None,
    calibrated: bool = False,
) -> Network:
    """The dimensions of `samples` are the first axes of every input."""

    def export(path: Path) -> None:
        example = stream()[0]
        axes = tuple(dict(enumerate(samples or ())) for _ in example)
        torch.onnx.export(
            _FirstOutput(module()).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_shapes=(axes,) if samples else None,
            external_data=False,
            verbose=False,
        )

    single = functools.partial(cached, name, export)
    quantize = files.static if calibrated else files.dynamic
    return Network(single, functools.partial(quantize, name, single), stream, {}, samples)


def _sentences() -> list[Feeds]:
    rng = np.random.default_rng(0)
    shapes = [(2, 40), (1, 11), (1, 77), (4, 23), (1, 190), (3, 58)]
    batches = [rng.integers(1000, 30000, shape) for shape in shapes]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in batches]


def _noise(name: str, *shapes: tuple[int, ...]) -> list[Feeds]:
    rng = np.random.default_rng(0)
    return [{name: rng.standard_normal(shape, np.float32)} for shape in shapes]


def _efficientnet_b0() -> Any:
    widths = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    module = transformers_module("EfficientNetForImageClassification", num_labels=1000, **widths)
    # Its own has a window larger than the image, which OpenVINO refuses.
    module.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return module


UNSEEN = {
    "efficientnet": exported_network("efficientnet", _efficientnet_b0, pictures, calibrated=True),
    "convnext": exported_network(
        "convnext",
        lambda: transformers_module(
            "ConvNextForImageClassification", num_labels=1000, layer_scale_init_value=0.5
        ),
        pictures,
        calibrated=True,
    ),
    "swin": exported_network(
        "swin",
        lambda: transformers_module(
            "SwinForImageClassification",
            "microsoft/swin-tiny-patch4-window7-224",
            attn_implementation="eager",  # PyTorch cannot export the other.
        ),
        pictures,
    ),
    "segformer": exported_network(
        "segformer",
        lambda: transformers_module("SegformerForSemanticSegmentation", num_labels=150),
        lambda: _noise("image", (1, 3, 512, 512)),
    ),
    "whisper": exported_network(
        "whisper",
        lambda: transformers_module("WhisperModel", "openai/whisper-tiny").encoder,
        lambda: _noise("spectrum", (1, 80, 3000)),
    ),
    "mpnet": exported_network(
        "mpnet",
        lambda: transformers_module("MPNetModel", "sentence-transformers/all-mpnet-base-v2"),
        _sentences,
        {"batch": [1], "length": [24, 160]},
    ),
}

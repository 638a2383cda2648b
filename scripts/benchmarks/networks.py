"""What a race needs to know of a network, and the three that the compiler is designed around."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.benchmarks import models_networks as networks, quantized_files as files, traffic

Feeds = dict[str, np.ndarray]


class Network(NamedTuple):
    """`fixed` has the sizes that it is compiled for. Any others are tuned at `samples`."""

    single: Callable[[], Path]
    quantized: Callable[[], Path]
    stream: Callable[[], list[Feeds]]
    fixed: Mapping[str, int]
    samples: Mapping[str, list[int]] | None = None


def pictures() -> list[Feeds]:
    return [{"image": image[None]} for image in files.images(4, seed=2)]


def _sentences() -> list[Feeds]:
    least, most = (1, traffic.LENGTHS[0]), (traffic.MOST_BATCH, traffic.LENGTHS[1])
    shapes = np.random.default_rng(0).integers(least, most, (12, 2), endpoint=True)
    return [networks.minilm_inputs(*shape) for shape in shapes]


def _classifier(name: str, file: Callable[[], Path]) -> Network:
    return Network(file, lambda: files.static(name, file), pictures, {"batch": 1})


FAMILIAR = {
    "resnet18": _classifier("resnet18", networks.resnet18_file),
    "mobilenet": _classifier("mobilenet", networks.mobilenet_file),
    "minilm": Network(
        networks.minilm_file,
        lambda: networks.minilm_file("model_quantized"),
        _sentences,
        {},
        traffic.SAMPLES,
    ),
}

"""Networks as ONNX files, exported as users do it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from examples import generate_text
from scripts.benchmarks.cache import cached
from scripts.benchmarks.catalogue import modules
from scripts.benchmarks.harness import Feeds

MINILM = "Xenova/all-MiniLM-L6-v2"


class FirstOutput(torch.nn.Module):
    """A text model gets its inputs by name, since tokenizers give them in another order."""

    def __init__(self, inner: Any, names: Sequence[str] = (), pooled: bool = False) -> None:
        super().__init__()
        self.inner, self.names, self.pooled = inner, names, pooled

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        named = dict(zip(self.names, given, strict=False))
        result = self.inner(**named) if "attention_mask" in named else self.inner(*given)
        x = result if isinstance(result, torch.Tensor) else result[0]
        if not self.pooled:
            return x
        mask = named["attention_mask"][..., None]
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def for_export(feeds: Feeds, axes: Sequence[str | None]) -> tuple[tuple[torch.Tensor, ...], Any]:
    """Example inputs and their dynamic axes, which `axes` names among the first of every input."""
    example = tuple(map(torch.from_numpy, feeds.values()))
    if not (dynamic := {n: axis for n, axis in enumerate(axes) if axis}):
        return example, None
    if 0 in dynamic:  # PyTorch would take a batch of one for fixed.
        example = tuple(torch.cat([x, x]) for x in example)
    return example, (tuple(dict(dynamic) for _ in example),)


def exported(
    name: str,
    module: Callable[[], Any],
    stream: Callable[[], list[Feeds]],
    axes: Sequence[str | None] = (),
) -> Path:
    def write(path: Path) -> None:
        example, dynamic = for_export(feeds := stream()[0], axes)
        torch.onnx.export(
            module().eval(),
            example,
            path,
            input_names=list(feeds),
            dynamic_shapes=dynamic,
            external_data=False,
            verbose=False,
        )

    return cached(name, write)


def resnet18() -> Path:
    example = {"image": np.zeros((2, 3, 224, 224), np.float32)}
    return exported(
        "resnet18", lambda: FirstOutput(modules.resnet18()), lambda: [example], ["batch"]
    )


def minilm(name: str = "model") -> Path:
    """As it is published, without pooling."""
    return Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def smollm2() -> Path:
    """With its cache of keys and values."""
    return cached("smollm2", lambda path: generate_text.export(modules.smollm2(), path))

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


def exported(
    name: str,
    module: Callable[[], Any],
    stream: Callable[[], list[Feeds]],
    axes: Sequence[str | None] = (),
    pooled: bool = False,
) -> Path:
    """`axes` names the dynamic ones among the first axes of every input. `pooled` takes the
    mean over the real tokens."""

    def write(path: Path) -> None:
        example, dynamic = stream()[0], {n: axis for n, axis in enumerate(axes) if axis}
        if 0 in dynamic:  # PyTorch would take a batch of one for fixed.
            example = {name: np.concatenate([x, x]) for name, x in example.items()}
        torch.onnx.export(
            FirstOutput(module(), list(example), pooled).eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_shapes=(tuple(dict(dynamic) for _ in example),) if dynamic else None,
            external_data=False,
            verbose=False,
        )

    return cached(name, write)


def resnet18() -> Path:
    example = {"image": np.zeros((2, 3, 224, 224), np.float32)}
    return exported("resnet18", modules.resnet18, lambda: [example], ["batch"])


def minilm(name: str = "model") -> Path:
    """As it is published, without pooling."""
    return Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def smollm2() -> Path:
    """With its cache of keys and values."""
    return cached("smollm2", lambda path: generate_text.export(modules.smollm2(), path))

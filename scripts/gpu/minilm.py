"""MiniLM's shapes with random weights, for a machine that cannot download the checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEADS = 12


class RandomMiniLM(nn.Module):
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        tables = {"word": 30522, "token_type": 2, "position": 512}
        shapes = {f"embeddings.{x}_embeddings.weight": (n, width) for x, n in tables.items()}
        parts = {f"attention.self.{x}": (width, width) for x in ("query", "key", "value")}
        parts |= {"attention.output.dense": (width, width), "output.dense": (width, 4 * width)}
        parts |= {"intermediate.dense": (4 * width, width)}
        parts |= dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (width,))
        layers = {f"encoder.layer.{n}.{x}": shape for n in range(6) for x, shape in parts.items()}
        for name, shape in (layers | {"embeddings.LayerNorm": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        self.names = list(shapes)
        self.values = nn.ParameterList(
            torch.randn(shape) / 20 + name.endswith("Norm.weight") for name, shape in shapes.items()
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return _bert(dict(zip(self.names, self.values, strict=True)), *inputs)


def _bert(
    weights: Mapping[str, Tensor], input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
) -> Tensor:
    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Tensor, name: str) -> Tensor:
        scale, shift = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, scale.shape, scale, shift, 1e-12)

    words, kinds, places = (
        weights[f"embeddings.{table}_embeddings.weight"]
        for table in ("word", "token_type", "position")
    )
    x = norm(words[input_ids] + kinds[token_type_ids] + places[: input_ids.shape[1]], "embeddings")
    mask = attention_mask[:, None, None, :].bool()
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{part}").unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = norm(linear(mixed, f"{layer}.attention.output.dense") + x, f"{layer}.attention.output")
        wide = functional.gelu(linear(x, f"{layer}.intermediate.dense"))
        x = norm(linear(wide, f"{layer}.output.dense") + x, f"{layer}.output")
    return x

"""The networks of the model benchmark: as ONNX files, and as PyTorch functions of their weights."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import platformdirs
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from examples import generate_text

CACHE = platformdirs.user_cache_path("tunebook-models")

_HEADS = 12


class _Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv2d(before, width, 1, stride, bias=False)
            self.downsample.extend([shortcut, nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its parts have the names that the checkpoint uses."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(max(width // 2, 64), width), _Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet18() -> nn.Module:
    network = ResNet18().eval()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network


class _MobileNetV3(nn.Module):
    """The large one. Its checkpoint's shapes say all but the strides and the activations."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = load_file(
            hf_hub_download("timm/mobilenetv3_large_100.ra_in1k", "model.safetensors")
        )

    def conv(self, x: Tensor, name: str, norm: str = "", stride: int = 1) -> Tensor:
        w, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if norm:
            gamma, beta, mean, variance = (
                self.weights[f"{norm}.{part}"]
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gamma / (variance + 1e-5).sqrt()
            w, bias = w * scale[:, None, None, None], beta - mean * scale
        return functional.conv2d(x, w, bias, stride, w.shape[-1] // 2, 1, x.shape[1] // w.shape[1])

    def forward(self, image: Tensor) -> Tensor:
        x = functional.hardswish(self.conv(image, "conv_stem", "bn1", 2))
        y = self.conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1").relu()
        x = x + self.conv(y, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        for stage, (count, stride) in enumerate([(2, 2), (3, 2), (4, 2), (2, 1), (3, 2)], 1):
            act = functional.relu if stage < 3 else functional.hardswish
            for n, at in enumerate(f"blocks.{stage}.{n}" for n in range(count)):
                y = act(self.conv(x, f"{at}.conv_pw", f"{at}.bn1"))
                y = act(self.conv(y, f"{at}.conv_dw", f"{at}.bn2", 1 if n else stride))
                if f"{at}.se.conv_reduce.weight" in self.weights:
                    gate = self.conv(y.mean((2, 3), True), f"{at}.se.conv_reduce").relu()
                    y = y * functional.hardsigmoid(self.conv(gate, f"{at}.se.conv_expand"))
                y = self.conv(y, f"{at}.conv_pwl", f"{at}.bn3")
                x = x + y if n else y
        x = functional.hardswish(self.conv(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
        x = functional.hardswish(self.conv(x.mean((2, 3), True), "conv_head")).flatten(1)
        return functional.linear(
            x, self.weights["classifier.weight"], self.weights["classifier.bias"]
        )


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """A file in the user's cache, which is written once, into a folder of its own."""
    if not (home := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        write(draft / f"{name}.onnx")
        draft.rename(home)
    return home / f"{name}.onnx"


def _classifier(name: str, network: Callable[[], nn.Module]) -> Path:
    """With a dynamic batch."""

    def export(path: Path) -> None:
        options = {"output_names": ["logits"], "external_data": False, "verbose": False}
        example = (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(
            network().eval(), example, path, dynamic_shapes=({0: "batch"},), **options
        )

    return cached(name, export)


def resnet18_file() -> Path:
    return _classifier("resnet18", resnet18)


def mobilenet_file() -> Path:
    return _classifier("mobilenet", _MobileNetV3)


def smollm2_file() -> Path:
    """With its cache of keys and values."""

    def export(path: Path) -> None:
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(generate_text.MODEL, dtype="float32")
        generate_text.export(network, path)

    return cached("smollm2", export)


def resnet18_functions() -> list[Callable[..., Tensor]]:
    """With batch norm folded, in each of PyTorch's two layouts."""
    from torch.fx.experimental.optimization import fuse

    plain, last = fuse(resnet18()), fuse(resnet18()).to(memory_format=torch.channels_last)
    return [plain, lambda image: last(image.contiguous(memory_format=torch.channels_last))]


def minilm_file(name: str = "model") -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def minilm_inputs(batch: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def minilm_functions() -> list[Callable[..., Tensor]]:
    """The checkpoint that the ONNX file was exported from, with PyTorch's fused attention."""
    weights = load_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    )
    return [lambda **inputs: _bert(weights, **inputs)]


class RandomMiniLM(nn.Module):
    """Its shapes, for a machine that cannot download the checkpoint."""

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

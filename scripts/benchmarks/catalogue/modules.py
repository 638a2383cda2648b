"""Networks as PyTorch modules. The ResNets' parts have the names that timm's checkpoints use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples import generate_text
from scripts.benchmarks.catalogue import inputs


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        # For each convolution: its channels in and out, its window and its stride
        shapes = [(before, width, 3, stride), (width, width, 3, 1)]
        if is_bottleneck:
            shapes = [(before, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.depth, self.after = len(shapes), shapes[-1][1]
        for n, shape in enumerate(shapes, 1):
            self.add_module(f"conv{n}", nn.Conv2d(*shape, shape[2] // 2, bias=False))
            self.add_module(f"bn{n}", nn.BatchNorm2d(shape[1]))
        self.downsample = nn.Sequential()
        if before != self.after:
            shortcut = nn.Conv2d(before, self.after, 1, stride, bias=False)
            self.downsample.extend([shortcut, nn.BatchNorm2d(self.after)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x))
        for n in range(2, self.depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(y.relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """By default, ResNet-18."""

    def __init__(self, depths: Sequence[int] = (2, 2, 2, 2), is_bottleneck: bool = False) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            self.add_module(f"layer{stage + 1}", blocks := nn.Sequential())
            for n in range(depth):
                stride = 2 if stage and not n else 1
                blocks.append(_Block(channels, 64 << stage, stride, is_bottleneck))
                channels = blocks[-1].after
        self.fc = nn.Linear(channels, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def _trained(module: nn.Module, checkpoint: str) -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module.load_state_dict(load_file(hf_hub_download(checkpoint, "model.safetensors")))
    return module.eval()


def resnet18() -> nn.Module:
    return _trained(ResNet(), "timm/resnet18.a1_in1k")


def resnet50() -> nn.Module:
    return _trained(ResNet((3, 4, 6, 3), is_bottleneck=True), "timm/resnet50.a1_in1k")


def from_transformers(kind: str, checkpoint: str = "", **settings: Any) -> Callable[[], Any]:
    """What makes a module of that class. Without a checkpoint, its weights are random."""

    def make() -> Any:
        import transformers

        torch.manual_seed(0)
        architecture = getattr(transformers, kind)
        if checkpoint:
            return architecture.from_pretrained(checkpoint, **settings)
        module = architecture(architecture.config_class(**settings))
        norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
        for norm in norms:  # Without the statistics of some images, the values would fade away.
            norm.reset_parameters()
            norm.momentum = 1
        if norms:
            module(torch.from_numpy(inputs.images(4, seed=0)))
        return module

    return make


def efficientnet_b0() -> nn.Module:
    widths = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    module = from_transformers("EfficientNetForImageClassification", num_labels=1000, **widths)()
    # Its own has a window larger than the image, which OpenVINO refuses.
    module.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return module


def whisper_encoder(checkpoint: str) -> nn.Module:
    return from_transformers("WhisperModel", checkpoint)().encoder


smollm2 = from_transformers("AutoModelForCausalLM", generate_text.MODEL, dtype="float32")

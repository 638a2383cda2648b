"""Pretrained networks with real inputs: some to search with, and others to judge by."""

from __future__ import annotations

import functools
import subprocess
import tempfile
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from scripts.benchmarks import padding
from scripts.benchmarks.networks import Feeds, pictures
from scripts.benchmarks.unseen_networks import UNSEEN, exported_network, transformers_module

SENTENCES = 192
_PHOTOGRAPHS = (
    "astronaut.png coffee.png motorcycle_left.png camera.png rocket.jpg ihc.png "  # noqa: SIM905
    "chelsea.png coins.png hubble_deep_field.jpg retina.jpg grass.png moon.png".split()
)


class Sampled(NamedTuple):
    """The first half of the `inputs` has nothing in common with the second."""

    file: Callable[[], Path]
    inputs: Callable[[], list[Feeds]]
    is_transformer: bool = True


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(before, width, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn1, self.bn2, self.bn3 = map(nn.BatchNorm2d, (width, width, 4 * width))
        self.downsample = nn.Sequential()
        if before != 4 * width:
            shortcut = nn.Conv2d(before, 4 * width, 1, stride, bias=False)
            self.downsample.extend([shortcut, nn.BatchNorm2d(4 * width)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


class _ResNet50(nn.Module):
    """Its parts have the names that the checkpoint uses."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(
                _Bottleneck(2 * width if width > 64 else 64, width, 1 + (width > 64)),
                *(_Bottleneck(4 * width, width, 1) for _ in range(count - 1)),
            )
            for width, count in ((64, 3), (128, 4), (256, 6), (512, 3))
        )
        self.fc = nn.Linear(2048, 1000)
        weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
        self.load_state_dict(load_file(weights))

    def forward(self, image: Tensor) -> tuple[Tensor]:
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return (self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1)),)


def _photographs(mean: Sequence[float], deviation: Sequence[float]) -> list[Feeds]:
    """Those that scikit-image ships: each whole, and its middle."""
    import skimage
    from PIL import Image

    found = []
    for name in _PHOTOGRAPHS:
        whole = Image.open(Path(skimage.data_dir, name)).convert("RGB")
        for picture in (whole, whole.crop(tuple(np.outer([0.2, 0.8], whole.size).ravel()))):
            pixels = (np.asarray(picture.resize((224, 224))) / 255 - mean) / deviation
            found.append({"image": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], "f")})
    return found


def spoken(text: str, voice: str) -> np.ndarray:
    """As `espeak-ng` says it, at 16 kHz."""
    from scipy.signal import resample_poly

    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", voice, "-w", file.name, text], check=True)
        with wave.open(file.name) as sound:
            levels = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / (1 << 15)
            return resample_poly(levels, 16_000, sound.getframerate())


def _speech() -> list[Feeds]:
    """Sentences in several voices."""
    from transformers import WhisperFeatureExtractor

    found, texts = [], padding.sentences(48)
    for n, voice in enumerate(["en-us", "en-gb", "en-us+f3", "en-gb+m3"] * 4):
        heard = spoken(" ".join(texts[3 * n : 3 * n + 1 + n % 3]), voice)
        spectrum = WhisperFeatureExtractor()(heard, sampling_rate=16_000, return_tensors="np")
        found.append({"spectrum": spectrum.input_features})
    return found


def _sentences(name: str) -> Sampled:
    def inputs() -> list[Feeds]:
        return padding.batches(name, padding.sentences(SENTENCES), 8)

    return Sampled(functools.partial(padding.pooled_file, name), inputs)


def _vit() -> torch.nn.Module:
    return transformers_module("ViTForImageClassification", "google/vit-base-patch16-224")


NETWORKS = {
    "minilm": _sentences("minilm"),
    "mpnet": _sentences("mpnet"),
    "vit": Sampled(
        exported_network("vit", _vit, pictures).single,
        functools.partial(_photographs, [0.5] * 3, [0.5] * 3),
    ),
    "resnet50": Sampled(
        exported_network("resnet50", _ResNet50, pictures).single,
        functools.partial(_photographs, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        is_transformer=False,
    ),
    "whisper": Sampled(UNSEEN["whisper"].single, _speech),
}

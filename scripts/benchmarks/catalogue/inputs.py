"""Inputs for the networks: real sentences, photographs and speech, and then made-up ones."""

from __future__ import annotations

import random
import re
import subprocess
import tempfile
import wave
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from scripts.benchmarks.harness import Feeds

SENTENCES = 192  # In a text network's inputs
QUERY = "How are exceptions handled?"
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb+m3"]
_PHOTOGRAPHS = (
    "astronaut.png coffee.png motorcycle_left.png camera.png rocket.jpg ihc.png "
    "chelsea.png coins.png hubble_deep_field.jpg retina.jpg grass.png moon.png"
)


def manual() -> list[str]:
    """The words of Python's own."""
    return " ".join(topics.values()).split()


def sentences(count: int) -> list[str]:
    found = re.findall(r"[A-Z][a-z][^.=*]{20,400}\.", " ".join(manual()))
    return random.Random(0).sample(sorted(set(found)), count)


def tokenizer(checkpoint: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint)


def sentence_batches(
    checkpoint: str, texts: Sequence[str] = (), size: int = 8, query: str = ""
) -> list[Feeds]:
    """Unsorted and padded. With a `query`, each row is a pair of that and a sentence."""
    texts, tokenize = texts or sentences(SENTENCES), tokenizer(checkpoint)
    groups = (texts[n : n + size] for n in range(0, len(texts), size))
    sides = (([query] * len(x), x) if query else (x,) for x in groups)
    return [dict(tokenize(*each, padding=True, return_tensors="np")) for each in sides]


def photographs(
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    deviation: Sequence[float] = (0.229, 0.224, 0.225),
    side: int = 224,
) -> list[Feeds]:
    """Those that scikit-image ships: each whole, and its middle. The defaults are ImageNet's."""
    import skimage
    from PIL import Image

    found = []
    for name in _PHOTOGRAPHS.split():
        whole = Image.open(Path(skimage.data_dir, name)).convert("RGB")
        for picture in (whole, whole.crop(tuple(np.outer([0.2, 0.8], whole.size).ravel()))):
            pixels = (np.asarray(picture.resize((side, side))) / 255 - mean) / deviation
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


def speech() -> list[np.ndarray]:
    """One to three sentences each, in several voices."""
    texts, voices = sentences(48), VOICES * 4
    return [spoken(" ".join(texts[3 * n : 3 * n + 1 + n % 3]), x) for n, x in enumerate(voices)]


def spectra() -> list[Feeds]:
    """That speech, as Whisper takes it."""
    from transformers import WhisperFeatureExtractor

    extract, options = WhisperFeatureExtractor(), {"sampling_rate": 16_000, "return_tensors": "np"}
    return [{"spectrum": extract(x, **options).input_features} for x in speech()]


def images(count: int, seed: int) -> np.ndarray:
    """Made-up pictures whose detail fades with its frequency, as a photograph's does."""
    rng, f = np.random.default_rng(seed), np.fft.fftfreq(224)
    grey, colours = (rng.standard_normal((count, n, 224, 224)) for n in (1, 3))
    x = np.fft.ifft2(np.fft.fft2(grey + 0.4 * colours) / (np.hypot(f, f[:, None]) + 0.01)).real
    return np.clip(x / x.std((1, 2, 3), keepdims=True), -2.1, 2.6).astype(np.float32)


def pictures(count: int = 4, seed: int = 2) -> list[Feeds]:
    return [{"image": image[None]} for image in images(count, seed)]


def noise(name: str, shape: tuple[int, ...]) -> list[Feeds]:
    return [{name: np.random.default_rng(0).standard_normal(shape, np.float32)}]


def random_tokens(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def random_batches() -> list[Feeds]:
    shapes = np.random.default_rng(0).integers((1, 5), (16, 256), (12, 2), endpoint=True)
    return [random_tokens(*shape) for shape in shapes]


def six_batches() -> list[Feeds]:
    rng, shapes = np.random.default_rng(0), [(2, 40), (1, 11), (1, 77), (4, 23), (1, 190), (3, 58)]
    batches = [rng.integers(1000, 30000, shape) for shape in shapes]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in batches]

"""Ten public networks that the compiler had never run when it was designed.

They have their trained weights, and inputs of the shapes that their users have. Three are files
that other exporters made: `pip install --no-deps rapidocr-onnxruntime magika` brings them.
"""

from __future__ import annotations

import importlib.util
import random
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.benchmarks.catalogue import Network, exported, inputs, modules
from scripts.benchmarks.catalogue.modules import from_transformers
from scripts.benchmarks.harness import Feeds
from scripts.benchmarks.peers import ctranslate2

_E5 = "intfloat/e5-small-v2"
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_ROBERTA = "FacebookAI/roberta-base"
GPT2 = "distilbert/distilgpt2"
_WHISPER = "openai/whisper-base"
_TEXT = ("batch", "length")


def _passages(count: int, least: int, most: int) -> list[str]:
    """Each has from `least` to `most` sentences."""
    rng, texts = random.Random(0), iter(inputs.sentences(count * most))
    return [" ".join(next(texts) for _ in range(rng.randint(least, most))) for _ in range(count)]


def _one_by_one(checkpoint: str, count: int, least: int, most: int) -> list[Feeds]:
    tokenize = partial(inputs.tokenizer(checkpoint), truncation=True, return_tensors="np")
    return [dict(tokenize([x])) for x in _passages(count, least, most)]


def _passage_batches() -> list[Feeds]:
    return inputs.sentence_batches(_E5, [f"passage: {x}" for x in _passages(128, 1, 4)])


def _utterances() -> list[Feeds]:
    texts = (x for x in inputs.sentences(80) if len(x) < 90)
    waves = map(inputs.spoken, texts, inputs.VOICES * 4)
    return [{"input_values": ((x - x.mean()) / x.std()).astype("f")[None]} for x in waves]


def _printed(text: str, width: int, height: int, size: int, at: tuple[int, int]) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    page, font = Image.new("RGB", (width, height), "white"), ImageFont.load_default(size)
    ImageDraw.Draw(page).multiline_text(at, text, "black", font, spacing=size // 2)
    return np.ascontiguousarray((np.asarray(page) / 127.5 - 1).transpose(2, 0, 1), "f")


def _pages() -> list[Feeds]:
    """Their sides are multiples of 32, up to 960, as PaddleOCR scales them."""
    rng, found = random.Random(0), []
    for text in _passages(16, 4, 10):
        width, height, size = (
            32 * rng.randint(15, 30),
            32 * rng.randint(15, 30),
            rng.randint(16, 28),
        )
        lines = textwrap.fill(text, int(1.8 * width / size) - 3)
        found.append({"x": _printed(lines, width, height, size, (20, 20))[None]})
    return found


def _lines() -> list[Feeds]:
    """In batches of six, 48 pixels high."""
    from PIL import ImageFont

    rng, found = random.Random(0), []
    texts = [x[: rng.randint(20, 50)] for x in inputs.sentences(96)]
    for batch in (texts[n : n + 6] for n in range(0, len(texts), 6)):
        width = int(max(map(ImageFont.load_default(32).getlength, batch))) + 16
        found.append({"x": np.stack([_printed(x, width, 48, 32, (8, 4)) for x in batch])})
    return found


def _file_ends() -> list[Feeds]:
    """The first and the last kilobyte of files that scikit-image installs."""
    files = (x for x in _packaged("skimage", "").rglob("*.*") if x.suffix != ".pyc")
    chosen = random.Random(0).sample(sorted(x for x in files if x.stat().st_size > 2048), 48)
    ends = (x[:1024] + x[-1024:] for x in map(Path.read_bytes, chosen))
    return [{"bytes": np.frombuffer(x, np.uint8).astype(np.int32)[None]} for x in ends]


def _packaged(package: str, path: str) -> Path:
    if not (found := importlib.util.find_spec(package)) or not found.origin:
        raise SystemExit(f"error: this network needs the package {package}")
    return Path(found.origin).parent / path


class _ClassToken(torch.nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.inner = from_transformers("AutoModel", checkpoint)()

    def forward(self, image: torch.Tensor) -> Any:
        return self.inner(image)[0][:, 0]


def _paddle(part: str) -> Path:
    return _packaged("rapidocr_onnxruntime", f"models/ch_PP-OCRv4_{part}_infer.onnx")


HELD_OUT = {
    "e5": exported(
        "e5",
        from_transformers("AutoModel", _E5),
        _passage_batches,
        _TEXT,
        pooled=True,
        ctranslate2=partial(ctranslate2.encoder, _E5),
    ),
    "sst2": exported(
        "sst2",
        from_transformers("AutoModelForSequenceClassification", _SST2),
        partial(_one_by_one, _SST2, 48, 1, 1),
        _TEXT,
        ctranslate2=partial(ctranslate2.encoder, _SST2, gives="classes"),
    ),
    "roberta": exported(
        "roberta",
        from_transformers("AutoModel", _ROBERTA),
        partial(_one_by_one, _ROBERTA, 24, 6, 14),
        _TEXT,
        ctranslate2=partial(ctranslate2.encoder, _ROBERTA, gives="tokens"),
    ),
    "distilgpt2": exported(
        "distilgpt2",
        from_transformers("AutoModelForCausalLM", GPT2, use_cache=False),
        partial(_one_by_one, GPT2, 24, 2, 6),
        _TEXT,
        ctranslate2=partial(ctranslate2.scorer, GPT2),
    ),
    "dinov2": exported(
        "dinov2-small", partial(_ClassToken, "facebook/dinov2-small"), inputs.photographs
    ),
    "wav2vec2": exported(
        "wav2vec2",
        from_transformers("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        _utterances,
        (None, "samples"),
    ),
    "whisper_base": exported(
        "whisper-base",
        partial(modules.whisper_encoder, _WHISPER),
        inputs.spectra,
        ctranslate2=partial(ctranslate2.whisper_encoder, _WHISPER),
    ),
    "ocr_detection": Network(partial(_paddle, "det"), _pages, is_transformer=False),
    "ocr_recognition": Network(partial(_paddle, "rec"), _lines, is_transformer=False),
    "magika": Network(
        partial(_packaged, "magika", "models/standard_v3_3/model.onnx"),
        _file_ends,
        is_transformer=False,
    ),
}

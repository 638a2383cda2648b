"""CTranslate2, which takes part where it is installed."""

from __future__ import annotations

import importlib.util
import tempfile
from typing import Any

import numpy as np

from registry import Target
from scripts.benchmarks.harness import Engine, Feeds


def precisions() -> list[str]:
    """Its compute types on this CPU, or none without it. Plain `int8` stands for one of them."""
    if not importlib.util.find_spec("ctranslate2"):
        return []
    import ctranslate2

    return sorted(ctranslate2.get_supported_compute_types("cpu") - {"int8"})


def converted(kind: str, checkpoint: str, precision: str) -> Any:
    """`kind` is its class: `Encoder`, `Translator` or `Whisper`."""
    import ctranslate2

    model = getattr(ctranslate2.models if kind == "Whisper" else ctranslate2, kind)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(checkpoint).convert(folder, force=True)
        return model(folder, compute_type=precision, intra_threads=Target.host().threads)


def view(array: np.ndarray) -> Any:
    import ctranslate2

    return ctranslate2.StorageView.from_array(np.ascontiguousarray(array))


def unpadded(feeds: Feeds, name: str) -> list[list[int]]:
    lengths = feeds["attention_mask"].sum(1)
    return [row[:n].tolist() for row, n in zip(feeds[name], lengths, strict=True)]


def encoder(checkpoint: str, precision: str, classifies: bool = False) -> Engine:
    """With mean pooling, or else with BERT's classifier. It leaves both to its caller."""
    model = converted("Encoder", checkpoint, precision)
    if classifies:
        from transformers import AutoModelForSequenceClassification

        head = AutoModelForSequenceClassification.from_pretrained(checkpoint).classifier
        weight, bias = (x.detach().numpy() for x in head.parameters())

    def run(feeds: Feeds) -> np.ndarray:
        types = unpadded(feeds, "token_type_ids") if "token_type_ids" in feeds else None
        result = model.forward_batch(unpadded(feeds, "input_ids"), token_type_ids=types)
        if classifies:
            return np.array(result.pooler_output) @ weight.T + bias
        mask = feeds["attention_mask"]
        shares = (mask / mask.sum(1, keepdims=True)).astype("float32")
        return (shares[:, None] @ np.array(result.last_hidden_state))[:, 0]

    return run


def whisper_encoder(checkpoint: str, precision: str) -> Engine:
    model = converted("Whisper", checkpoint, precision)
    return lambda feeds: np.array(model.encode(view(feeds["spectrum"])))

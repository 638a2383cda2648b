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
    """`kind` is its class: `Encoder`, `Generator`, `Translator` or `Whisper`."""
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


def encoder(checkpoint: str, precision: str, gives: str = "means") -> Engine:
    """It `gives` its "tokens", their "means", or "classes" by BERT's or DistilBERT's head. It
    leaves pooling and classifying to its caller."""
    model, head = converted("Encoder", checkpoint, precision), {}
    if gives == "classes":
        from transformers import AutoModelForSequenceClassification

        weights = AutoModelForSequenceClassification.from_pretrained(checkpoint).state_dict()
        head = {name: x.numpy() for name, x in weights.items() if "classifier" in name}

    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return x @ head[f"{name}.weight"].T + head[f"{name}.bias"]

    def run(feeds: Feeds) -> np.ndarray:
        has_types = feeds.get("token_type_ids", np.zeros(0)).any()
        types = unpadded(feeds, "token_type_ids") if has_types else None
        result = model.forward_batch(unpadded(feeds, "input_ids"), token_type_ids=types)
        if "classifier.bias" in head and "pre_classifier.bias" not in head:
            return dense(np.array(result.pooler_output), "classifier")
        tokens, mask = np.asarray(result.last_hidden_state), feeds["attention_mask"]
        if head:
            return dense(dense(tokens[:, 0], "pre_classifier").clip(0), "classifier")
        if gives == "tokens":
            return tokens
        shares = (mask / mask.sum(1, keepdims=True)).astype("float32")
        return (shares[:, None] @ tokens)[:, 0]

    return run


def scorer(checkpoint: str, precision: str) -> Engine:
    """A decoder's logits at every position."""
    model = converted("Generator", checkpoint, precision)
    return lambda feeds: np.asarray(model.forward_batch(unpadded(feeds, "input_ids")))


def whisper_encoder(checkpoint: str, precision: str) -> Engine:
    model = converted("Whisper", checkpoint, precision)
    return lambda feeds: np.array(model.encode(view(feeds["spectrum"])))


def greedy(checkpoint: str, tokenizer: Any, count: int) -> Engine:
    """The likeliest `count` tokens after a prompt, in `float32`."""
    model = converted("Generator", checkpoint, "float32")

    def run(prompt: list[int]) -> np.ndarray:
        words = tokenizer.convert_ids_to_tokens(prompt)
        (result,) = model.generate_batch(
            [words], max_length=count, end_token=[], include_prompt_in_result=False
        )
        return np.array(result.sequences_ids[0])

    return run

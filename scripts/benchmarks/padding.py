"""Unsorted batches of real sentences, against ONNX Runtime and CTranslate2 in float32.

Two embedding models with mean pooling, and a reranker. The sentences are from Python's own manual.
CTranslate2 and sentence-transformers take part if they are installed.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import random
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import tuner
from registry import Target
from scripts.benchmarks.models_networks import cached
from scripts.benchmarks.networks import Feeds
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.cli.output import duration

CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_QUERY = "How are exceptions handled?"

_Engine = Callable[[Any], np.ndarray]


class _Pooled(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        inputs = dict(zip(self.names, given, strict=True))
        x, mask = self.inner(**inputs)[0], inputs["attention_mask"][..., None]
        return x if x.ndim == 2 else (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def sentences(count: int) -> list[str]:
    found = re.findall(r"[A-Z][a-z][^.=*]{20,400}\.", " ".join(" ".join(topics.values()).split()))
    return random.Random(0).sample(sorted(set(found)), count)


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime"))
    for name in args.networks or CHECKPOINTS:
        _race_file(name, args)
    if not args.networks and importlib.util.find_spec("sentence_transformers"):
        _race_encode(CHECKPOINTS["minilm"], args)


def batches(name: str, texts: Sequence[str], size: int) -> list[Feeds]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS[name])
    groups = (texts[n : n + size] for n in range(0, len(texts), size))
    sides = (([_QUERY] * len(x), x) if name == "reranker" else (x,) for x in groups)
    return [dict(tokenizer(*each, padding=True, return_tensors="np")) for each in sides]


def _module(name: str) -> Any:
    import transformers

    ranks = name == "reranker"
    kind = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
    return kind.from_pretrained(CHECKPOINTS[name])


def pooled_file(name: str) -> Path:
    def export(path: Path) -> None:
        names = list(feeds := batches(name, sentences(3), 3)[0])
        example = tuple(map(torch.from_numpy, feeds.values()))
        shapes = (tuple({0: "batch", 1: "length"} for _ in names),)
        options = {"input_names": names, "external_data": False, "verbose": False}
        pooled = _Pooled(_module(name), names).eval()
        torch.onnx.export(pooled, example, path, dynamic_shapes=shapes, **options)

    return cached(f"{name}-pooled", export)


def _race_file(name: str, args: argparse.Namespace) -> None:
    path, texts = pooled_file(name), sentences(args.sentences)
    run, peer = tuner.compile(tuner.load_onnx(path)), onnx_runtime(path, Target.host().threads)
    engines: dict[str, _Engine] = {
        "tunebook": lambda feeds: next(iter(run(feeds).values())),
        "ONNX Runtime": lambda feeds: peer.run(None, feeds)[0],
    }
    engines |= ctranslate2(
        CHECKPOINTS[name], _module(name).classifier if name == "reranker" else None
    )
    for size in args.batches:
        stream = batches(name, texts, size)
        masks = np.concatenate([x["attention_mask"].ravel() for x in stream])
        _report(f"{name}, batches of {size}, {masks.mean():.0%} real", engines, stream, args.rounds)


def _race_encode(checkpoint: str, args: argparse.Namespace) -> None:
    """`encode` sorts its sentences by length, and its times include tokenising."""
    from sentence_transformers import SentenceTransformer

    eager, ours = SentenceTransformer(checkpoint), SentenceTransformer(checkpoint)
    options = {"skip_padding": True, "freeze": True}
    ours.compile(backend="tunebook", options=options, dynamic=True)
    engines: dict[str, _Engine] = {"tunebook": ours.encode, "eager": eager.encode}

    def encode(engine: _Engine, texts: list[str]) -> np.ndarray:
        order = np.argsort([-len(text) for text in texts])
        batches = ([texts[n] for n in order[at : at + 32]] for at in range(0, len(texts), 32))
        x = np.concatenate(
            [engine(eager.tokenizer(x, padding=True, return_tensors="np")) for x in batches]
        )
        return np.asarray(x / np.linalg.norm(x, axis=1, keepdims=True))[np.argsort(order)]

    engines |= {name: functools.partial(encode, x) for name, x in ctranslate2(checkpoint).items()}
    texts = sentences(args.sentences)
    for size in (32, len(texts)):
        stream = [texts[n : n + size] for n in range(0, len(texts), size)]
        _report(f"SentenceTransformer.encode, {size} at a time", engines, stream, args.rounds)


def ctranslate2(
    checkpoint: str, classifier: torch.nn.Module | None = None, precision: str = "float32"
) -> dict[str, _Engine]:
    """It has no MPNet, and leaves pooling and classifying to its caller."""
    if not importlib.util.find_spec("ctranslate2") or "mpnet" in checkpoint:
        return {}
    library = importlib.import_module("ctranslate2")
    with tempfile.TemporaryDirectory() as folder:
        library.converters.TransformersConverter(checkpoint).convert(folder, force=True)
        encoder = library.Encoder(
            folder, compute_type=precision, intra_threads=Target.host().threads
        )
    head = classifier and [x.detach().numpy() for x in classifier.parameters()]

    def run(feeds: Feeds) -> np.ndarray:
        mask = feeds["attention_mask"]
        ids, types = (
            [row[:n].tolist() for row, n in zip(feeds[name], mask.sum(1), strict=True)]
            for name in ("input_ids", "token_type_ids")
        )
        result = encoder.forward_batch(ids, token_type_ids=types)
        if head:
            return np.asarray(np.array(result.pooler_output) @ head[0].T + head[1])
        weights = (mask / mask.sum(1, keepdims=True)).astype("float32")
        return np.asarray((weights[:, None] @ np.array(result.last_hidden_state))[:, 0])

    return {"CTranslate2": run}


def _report(what: str, engines: dict[str, _Engine], stream: Sequence[Any], rounds: int) -> None:
    calls = {name: lambda x=x: list(map(x, stream)) for name, x in engines.items()}
    require_same({name: call() for name, call in calls.items()}, list(calls)[1])
    times = race(calls, rounds=rounds)
    ours = times.pop("tunebook")
    gains = ", ".join(f"{speedup(ours, theirs):.2f}× {name}" for name, theirs in times.items())
    print(f"{what}: {duration(statistics.median(ours) / len(stream))}, {gains}", flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench padding", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=CHECKPOINTS)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--sentences", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""Unsorted batches of real sentences, against ONNX Runtime and CTranslate2 in float32.

Two embedding models with mean pooling, a reranker, and `SentenceTransformer.encode`, which needs
sentence-transformers. The sentences are from Python's own manual. CTranslate2 takes part if it is
installed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import tuner
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import MINILM, MPNET, PRETRAINED, RANKING, RERANKER, inputs
from scripts.benchmarks.harness import Count, Names, Sizes
from scripts.benchmarks.peers import ctranslate2, onnx_runtime

# The network, its tokenizer, and the query that comes before each sentence
CASES = {
    "minilm": (PRETRAINED["minilm"], MINILM, ""),
    "reranker": (RANKING, RERANKER, inputs.QUERY),
    "mpnet": (PRETRAINED["mpnet"], MPNET, ""),
    "encode": None,
}


def main(
    only: Names = tuple(CASES), batches: Sizes = (8, 32), sentences: Count = 64, rounds: Count = 5
) -> None:
    texts = inputs.sentences(sentences)
    for name, case in harness.chosen(only, CASES).items():
        if case is None:
            _race_encode(texts, rounds)
            continue
        network, checkpoint, query = case
        run = tuner.compile(tuner.load_onnx(path := network.file()))
        engines = {"tunebook": run, "ONNX Runtime": onnx_runtime.engine(path)}
        if network.ctranslate2 and ctranslate2.precisions():
            engines["CTranslate2"] = network.ctranslate2("float32")
        for size in batches:
            stream = inputs.sentence_batches(checkpoint, texts, size, query)
            real = np.concatenate([x["attention_mask"].ravel() for x in stream]).mean()
            harness.compare(f"{name}, batches of {size}, {real:.0%} real", engines, stream, rounds)


def _race_encode(texts: Sequence[str], rounds: int) -> None:
    """`encode` sorts its sentences by length, and its times include tokenising."""
    from sentence_transformers import SentenceTransformer

    eager, ours = SentenceTransformer(MINILM), SentenceTransformer(MINILM)
    ours.compile(backend="tunebook", options={"skip_padding": True, "freeze": True}, dynamic=True)
    engines = {"tunebook": ours.encode, "eager": eager.encode}

    def encode(group: list[str]) -> np.ndarray:
        order = np.argsort([-len(text) for text in group])
        x = peer(eager.tokenizer([group[n] for n in order], padding=True, return_tensors="np"))
        return (x / np.linalg.norm(x, axis=1, keepdims=True))[np.argsort(order)]

    if ctranslate2.precisions():
        peer, engines["CTranslate2"] = ctranslate2.encoder(MINILM, "float32"), encode
    stream = [texts[n : n + 32] for n in range(0, len(texts), 32)]
    harness.compare("SentenceTransformer.encode, 32 at a time", engines, stream, rounds)

"""SmolLM2-135M's perplexity on Python's manual, with a plan of as many bytes as llama.cpp's Q4_0.

As in `llama-perplexity`, the text is cut into chunks, and the second half of each is scored. To run
that on the same text, give `--text FILE` here, and `-f FILE -c 256 --chunks 24` there.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

import tuner
from examples.generate_text import MODEL
from registry import Registry, dispatch
from scripts.benchmarks.catalogue import inputs, modules
from scripts.benchmarks.harness import Count
from tuner.graph.tensors import byte_size

_SAMPLES = 24


class _Logits(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor) -> Any:
        return self.inner(ids, use_cache=False).logits


def main(length: Count = 256, chunks: Count = 24, text: Path | None = None) -> None:
    words, tokenizer = inputs.manual(), inputs.tokenizer(MODEL)
    seen, scored = " ".join(words[-20_000:]), " ".join(words[:20_000])
    if text:
        text.write_text(scored, "utf-8")

    def cut(whole: str, count: int) -> list[dict[str, np.ndarray]]:
        return [{"ids": x} for x in np.resize(tokenizer(whole)["input_ids"], (count, 1, length))]

    module, tests = _Logits(modules.smollm2()).eval(), cut(scored, chunks)
    model = tuner.from_torch(module, torch.from_numpy(tests[0]["ids"]), max_error=0.9)
    with Registry(":memory:") as db, dispatch(db):
        for name, plan in (("float32", {}), ("4 bits", {"*lm_head*": "int8", "*": "int4"})):
            db.commit_plan(model, plan, samples=cut(seen, _SAMPLES) if plan else None)
            run, losses = tuner.compile(model), []
            for feeds in tests:
                logits, ids = (
                    torch.from_numpy(x[0, length // 2 :])
                    for x in (run(feeds)["output"], feeds["ids"])
                )
                losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], ids[1:])))
            weights = {x for layer in run.model.layers for x in layer.sources if x.constant}
            narrow = sum(byte_size(x) for x in weights if x.dtype != "float32") / 1e6
            print(f"{name}: perplexity {np.exp(np.mean(losses)):.2f}, {narrow:.1f} MB are narrow")

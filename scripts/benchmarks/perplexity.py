"""SmolLM2-135M's perplexity on Python's manual, with a plan of as many bytes as llama.cpp's Q4_0.

As in `llama-perplexity`, the text is cut into chunks, and the second half of each is scored. To run
that on the same text, give `--text FILE` here, and `-f FILE -c 256 --chunks 24` there.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import tuner
from registry import Registry, dispatch
from tuner.graph.tensors import byte_size

_CHECKPOINT, _SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 24


class _Logits(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor) -> Any:
        return self.inner(ids, use_cache=False).logits


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser("scripts/bench perplexity", description=__doc__)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--chunks", type=int, default=24)
    parser.add_argument("--text", type=Path, help="write the scored text to this file")
    args = parser.parse_args()
    words = " ".join(topics.values()).split()
    seen, scored = " ".join(words[-20_000:]), " ".join(words[:20_000])
    if args.text:
        args.text.write_text(scored, "utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(_CHECKPOINT)

    def chunks(text: str, count: int) -> list[dict[str, np.ndarray]]:
        ids = np.resize(tokenizer(text)["input_ids"], (count, 1, args.length))
        return [{"ids": x} for x in ids]

    module = transformers.AutoModelForCausalLM.from_pretrained(_CHECKPOINT, dtype=torch.float32)
    tests = chunks(scored, args.chunks)
    model = tuner.from_torch(
        _Logits(module).eval(), torch.from_numpy(tests[0]["ids"]), max_error=0.9
    )
    with Registry(":memory:") as db, dispatch(db):
        for name, plan in (("float32", {}), ("4 bits", {"*lm_head*": "int8", "*": "int4"})):
            db.commit_plan(model, plan, samples=chunks(seen, _SAMPLES) if plan else None)
            run, losses = tuner.compile(model), []
            for feeds in tests:
                logits, ids = (
                    torch.from_numpy(x[0, args.length // 2 :])
                    for x in (run(feeds)["output"], feeds["ids"])
                )
                losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], ids[1:])))
            weights = {x for layer in run.model.layers for x in layer.sources if x.constant}
            narrow = sum(byte_size(x) for x in weights if x.dtype != "float32") / 1e6
            print(f"{name}: perplexity {np.exp(np.mean(losses)):.2f}, {narrow:.1f} MB are narrow")


if __name__ == "__main__":
    main()

"""SmolLM2-135M's `generate` under `torch.compile`, against eager: a token's time, and memory.

Each way has a process of its own. It answers prompts of three lengths, which makes PyTorch compile
several graphs, and then the last one again, which is timed.
"""

from __future__ import annotations

import resource
import timeit
from typing import Any

import torch

from examples.generate_text import MODEL
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import inputs, modules
from scripts.benchmarks.harness import Count

_PROMPTS = (
    "The capital of France is",
    "Here is a recipe for bread that needs only flour, water, salt and",
    "A compiler turns a program into machine code. The first thing that it does with the text is",
)


def main(tokens: Count = 16) -> None:
    right, eager_peak, eager_seconds = harness.in_new_process(_generated, tokens, None)
    for way, options in {"default": {}, "frozen": {"freeze": True}}.items():
        texts, peak, seconds = harness.in_new_process(_generated, tokens, options)
        harness.require_same({way: texts, "eager": right}, "eager")
        notes = {way: f"{peak / eager_peak:.2f}× the memory", "eager": f"{eager_peak >> 10:,} MB"}
        harness.report(way, {way: [seconds], "eager": [eager_seconds]}, notes)


def _generated(tokens: int, options: dict[str, Any] | None) -> tuple[list[Any], int, float]:
    """The texts, the peak memory in kB, and a token's seconds."""
    model, tokenizer = modules.smollm2(), inputs.tokenizer(MODEL)
    if options is not None:
        model.forward = torch.compile(model.forward, backend="tunebook", options=options)

    def answer(prompt: str) -> Any:
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        wishes = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **wishes).numpy()

    texts = list(map(answer, _PROMPTS))
    seconds = min(timeit.repeat(lambda: answer(_PROMPTS[-1]), number=1, repeat=3))
    return texts, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, seconds / tokens

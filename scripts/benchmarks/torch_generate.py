"""`generate` of a language model under `torch.compile`, against eager: memory, and a token's time.

Each way has a process of its own. It answers prompts of three lengths, which makes PyTorch compile
several graphs, and then the last one again, which is timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from scripts.benchmarks.race import describe_machine
from tuner.cli.output import duration

_WAYS = {"eager": None, "default": {}, "frozen": {"freeze": True}}
_PROMPTS = (
    "The capital of France is",
    "Here is a recipe for bread that needs only flour, water, salt and",
    "A compiler turns a program into machine code. The first thing that it does with the text is",
)


class Run(NamedTuple):
    tokens: list[list[int]]
    peak_bytes: int
    token_seconds: float


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench torch_generate", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    print(describe_machine("torch", "transformers"))
    runs: dict[str, Run] = {}
    for way, options in _WAYS.items():
        run = runs[way] = _in_new_process(args, options)
        eager = runs["eager"]
        same = sum(a == b for a, b in zip(run.tokens, eager.tokens, strict=True))
        print(
            f"{way}: peak {run.peak_bytes >> 20:,} MB ({run.peak_bytes / eager.peak_bytes:.2f}× "
            f"eager's), {duration(run.token_seconds)} a token "
            f"({eager.token_seconds / run.token_seconds:.2f}× as fast), "
            f"{same} of {len(_PROMPTS)} texts as eager's",
            flush=True,
        )


def _in_new_process(*args: Any) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(generated, *args).result()


def generated(args: argparse.Namespace, options: dict[str, Any] | None) -> Run:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    if options is not None:
        model.forward = torch.compile(model.forward, backend="tunebook", options=options)

    def answer(prompt: str) -> list[int]:
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        counts = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, do_sample=False, **counts)[0].tolist()

    tokens, times = list(map(answer, _PROMPTS)), []
    for _ in range(3):
        start = time.perf_counter()
        answer(_PROMPTS[-1])
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Run(tokens, peak, min(times) / args.tokens)


if __name__ == "__main__":
    main()

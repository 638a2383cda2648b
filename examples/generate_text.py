"""Generate text with a language model, one token a call, in a session that keeps its cache.

    python examples/generate_text.py "Why is the sky blue?"

It needs the extra `bench`. The first run downloads the model, exports it with its cache of keys and
values, and saves it compiled. Later runs load that file, and the tokenizer.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Registry, dispatch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Arrays = Mapping[str, np.ndarray]


def generate(step: Callable[[Arrays], Arrays], prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest tokens after `prompt`, without end. `step` is a session with an empty cache."""
    tokens, seen = list(prompt), 0
    while True:
        total = seen + len(tokens)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total)[None],
        }
        tokens, seen = [int(step(inputs)["logits"][0, -1].argmax())], total
        yield tokens[0]


def export(network: Any, path: Path) -> None:
    """Write a causal model of transformers as ONNX, with its cache as plain inputs and outputs."""
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> list[Any]:
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.network(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            return [result.logits, *(x for each in cache.layers for x in (each.keys, each.values))]

    with torch.no_grad():
        layers = network(torch.ones(2, 5, dtype=torch.int64), use_cache=True).past_key_values.layers
    parts = [f"{n}.{part}" for n in range(len(layers)) for part in ("key", "value")]
    past = [x.contiguous() for each in layers for x in (each.keys, each.values)]
    ids, positions = torch.ones(2, 3, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    new, cached = {0: "batch", 1: "length"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        Step().eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{part}" for part in parts],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [cached] * len(past)),
        verbose=False,
    )


def build(name: str, precision: str | None, seconds: float, db: str, saved: Path) -> None:
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder, Registry(db) as registry:
        path = Path(folder, "decoder.onnx")
        export(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), path)
        model = tuner.load_onnx(path, {"batch": 1}, precision, last_logits=True)
        if seconds:
            sizes = {"length": [1, 64], "past": [64], "total": [128]}
            tuner.tune(model, registry, seconds=seconds, dims=sizes)
        with dispatch(registry):
            tuner.compile(model).save(saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--precision", choices=("bfloat16", "int8", "int4"))
    parser.add_argument("--seconds", type=float, default=0, help="tune so long, and save again")
    parser.add_argument("--db", default="schedules.db")
    parser.add_argument("--saved", type=Path, help="default: named after the model and precision")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    args = parser.parse_args()

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    saved = args.saved or Path(f"{Path(args.model).name}-{args.precision or 'float32'}.tunebook")
    if args.seconds or not saved.exists():
        build(args.model, args.precision, args.seconds, args.db, saved)

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    else:
        prompt = tokenizer.encode(args.question)
    tokens = generate(tuner.load(saved).session(), prompt)
    for _, token in zip(range(args.tokens), tokens, strict=False):
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode([token]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()

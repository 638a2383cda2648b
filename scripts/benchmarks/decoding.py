"""Generate text with SmolLM2-135M in a session, against ONNX Runtime and the memory's bandwidth.

The model is saved, and loaded in a new process. The first run downloads 270 MB and exports it.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from examples import generate_text
from examples.generate_text import Arrays, generate
from registry import Target, dispatch
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.backends.cpu.peaks import reading
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.measure.race import take_turns, wait_for_idle_threads

QUESTION = "Tell me a long story about a lighthouse keeper."
_TURN, _ROUNDS = 8, 24  # The tokens in a turn, and the turns beside the memory


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scripts.benchmarks.models_networks import smollm2_file  # The new process is spared both.

    args = _arguments()
    print(describe_machine("onnxruntime", "torch", "transformers"))
    network = AutoModelForCausalLM.from_pretrained(generate_text.MODEL, dtype="float32")
    chat, tokenizer = (
        [{"role": "user", "content": QUESTION}],
        AutoTokenizer.from_pretrained(generate_text.MODEL),
    )
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    expected = list(itertools.islice(generate(_pytorch(network), prompt), args.tokens))
    path, weights = smollm2_file(), sum(x.nbytes for x in network.parameters())
    with registry_in_scratch(args) as (db, folder):
        model, saved = tuner.load_onnx(path, {"batch": 1}), Path(folder, "decoder.tunebook")
        if args.seconds:
            sizes = {"length": [1, args.prompt], "past": [args.prompt], "total": [2 * args.prompt]}
            tuner.tune(model, db, seconds=args.seconds, dims=sizes, seed=0)
        with dispatch(db):
            tuner.compile(model).save(saved)
        child = multiprocessing.get_context("spawn").Process(
            target=_measure, args=(saved, path, prompt, expected, weights, args)
        )
        child.start()
        child.join()
    raise SystemExit(child.exitcode)


def _measure(
    saved: Path,
    path: Path,
    prompt: list[int],
    expected: list[int],
    weights: int,
    args: argparse.Namespace,
) -> None:
    run, peer = tuner.load(saved), onnx_runtime(path, Target.host().threads)
    engines = {"tunebook": run.session, "ONNX Runtime": lambda: with_cache(peer)}
    text = np.random.default_rng(0).integers(1000, 40000, max(args.far, args.prompt)).tolist()
    _decode(engines, prompt, expected)
    _against_memory(run, text[: args.far], weights)
    _prompt(engines, text[: args.prompt], args.rounds)


def _decode(engines: dict[str, Any], prompt: list[int], expected: list[int]) -> None:
    streams = {name: generate(session(), prompt) for name, session in engines.items()}
    made = {name: [next(stream)] for name, stream in streams.items()}
    turns = {name: functools.partial(turn, streams[name], made[name]) for name in streams}
    ours, theirs = alternately(turns, -(-len(expected) // _TURN))
    for name, tokens in made.items():
        if tokens[: len(expected)] != expected:
            raise SystemExit(f"error: the tokens of {name} are not those of PyTorch")
    rate, their_rate = (1 / statistics.mean(each) for each in (ours, theirs))
    print(f"{len(expected)} tokens equal PyTorch's. At lengths that the process had not met:")
    print(f"  {rate:.1f} a second, {speedup(ours, theirs):.2f}× ONNX Runtime ({their_rate:.1f})")


def _against_memory(run: Any, text: list[int], weights: int) -> None:
    """Early and late tokens take turns with a loop that only reads as many bytes as the weights."""
    near, far = _ROUNDS * _TURN // 2, len(text)  # The positions in the middle of the turns
    streams = [generate(run.session(), text[: max(at - near, 1)]) for at in (near, far)]
    early, late = (functools.partial(turn, stream, [next(stream)]) for stream in streams)
    turns = {"reading": reading(weights), "early": early, "late": late}
    floor, soon, later = alternately(turns, _ROUNDS)
    states = (x.shape for name, x in run.model.inputs.items() if name.startswith("past"))
    each = sum(4 * heads * width for _, heads, _, width in states)
    share = speedup(soon, floor) * (1 + each * near / weights)
    rate = weights / statistics.median(floor) / 1e9
    print(f"  {share:.0%} of the limit at position {near}: {weights / 1e6:.0f} MB, {rate:.1f} GB/s")
    more = (weights + each * far) / (weights + each * near)
    print(f"  position {far} takes {speedup(soon, later):.3f}× as long, for {more:.3f}× the bytes")


def _prompt(engines: dict[str, Any], text: list[int], rounds: int) -> None:
    ids, positions = np.array([text]), np.arange(len(text))[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
    calls = {name: lambda start=start: start()(feeds)["logits"] for name, start in engines.items()}
    require_same({name: [call()] for name, call in calls.items()}, "ONNX Runtime")
    ours, theirs = race(calls, rounds=rounds, turn=0.3).values()
    times = f"{statistics.median(ours):.3f} s against {statistics.median(theirs):.3f} s"
    print(f"A prompt of {len(text)} tokens: {speedup(ours, theirs):.2f}× ONNX Runtime ({times})")


def turn(stream: Iterator[int], made: list[int]) -> float:
    """The seconds a token."""
    started = time.perf_counter()
    made += itertools.islice(stream, _TURN)
    return (time.perf_counter() - started) / _TURN


def alternately(turns: dict[str, Callable[[], float]], rounds: int) -> list[list[float]]:
    def when_idle(own: Callable[[], float]) -> float:
        wait_for_idle_threads()
        return own()

    patient = {name: functools.partial(when_idle, own) for name, own in turns.items()}
    return list(take_turns(patient, rounds).values())


def with_cache(session: Any) -> Callable[[Arrays], Arrays]:
    """ONNX Runtime, with its cache passed back without a copy."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}

    def step(inputs: Arrays) -> Arrays:
        logits, *presents = session.run(None, {**inputs, **cache})
        cache.update(zip(cache, presents, strict=True))
        return {"logits": logits}

    return step


def _pytorch(network: Any) -> Callable[[Arrays], Arrays]:
    import torch
    from transformers import DynamicCache

    cache = DynamicCache()

    @torch.inference_mode()
    def step(inputs: Arrays) -> Arrays:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        return {"logits": network(**tensors, past_key_values=cache).logits.numpy()}

    return step


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench decoding", description=__doc__)
    add_tuning_options(parser, seconds=0, rounds=9)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=256, help="the tokens of the long prompt")
    parser.add_argument("--far", type=int, default=1000, help="the late position")
    return parser.parse_args()


if __name__ == "__main__":
    main()

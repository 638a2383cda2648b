"""SmolLM2-135M with 4-bit weights, against ONNX Runtime on the same file and llama.cpp's Q4_0.

The model is saved, and loaded in a new process. For llama.cpp, build it with GGML_NATIVE=ON, and
make the GGUF file with its convert_hf_to_gguf.py and llama-quantize. It times itself, without
sampling, and gives a prompt's last logits alone.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import multiprocessing
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tuner
from examples.generate_text import generate
from registry import Target, dispatch
from scripts.benchmarks.decoding import alternately, with_cache
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, speedup
from tuner.backends.cpu.peaks import reading
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.reference.compare import relative_error

PASSAGE = (
    "The lighthouse stood at the end of a long spit of shingle, and its keeper climbed the stairs "
    "each evening to light the lamp. In winter the road flooded, so he kept a store of oil, flour "
    "and books, and wrote down the name of every ship that passed."
)


def main() -> None:
    from transformers import AutoTokenizer

    from examples.generate_text import MODEL
    from scripts.benchmarks import models_networks, quantized_files

    args, path = _arguments(), quantized_files.four_bit_decoder()
    print(describe_machine("onnxruntime"))
    with registry_in_scratch(args) as (db, folder):
        model, saved = tuner.load_onnx(path, {"batch": 1}), Path(folder, "decoder.tunebook")
        if args.seconds:
            sizes = {"length": [1, args.prompt], "past": [64], "total": [64 + args.prompt]}
            tuner.tune(model, db, seconds=args.seconds, dims=sizes, seed=0)
        with dispatch(db):
            tuner.compile(model).save(saved)
        text = AutoTokenizer.from_pretrained(MODEL)(PASSAGE)["input_ids"]
        given = saved, path, models_networks.smollm2_file(), text
        child = multiprocessing.get_context("spawn").Process(
            target=_measure, args=(*given, quantized_files.four_bit_bytes(path), args)
        )
        child.start()
        child.join()
    raise SystemExit(child.exitcode)


def _measure(
    saved: Path, path: Path, single: Path, text: list[int], weights: int, args: argparse.Namespace
) -> None:
    own, threads = _resident(), Target.host().threads
    run = tuner.load(saved)
    _decoding(run.session, text, args.tokens)
    print(
        f"Resident after {args.tokens} tokens: {(_resident() - own) / 1e6:.0f} MB beside the "
        f"interpreter's {own / 1e6:.0f}, for a file of {path.stat().st_size / 1e6:.0f} MB"
    )
    peer = onnx_runtime(path, threads)
    engines = {"tunebook": run.session, "ONNX Runtime": lambda: with_cache(peer)}
    exact = with_cache(onnx_runtime(single, threads))(_feeds(text))["logits"]
    for name, start in engines.items():
        print(f"Error of {name}: {relative_error(start()(_feeds(text))['logits'], exact):.3f}")

    turns = {n: functools.partial(_decoding, x, text[:1], args.tokens) for n, x in engines.items()}
    turns["the limit"] = reading(weights)
    _report(f"A token, which reads {weights / 1e6:.0f} MB", turns, 0, args.tokens, args)
    feeds = _feeds(list(itertools.islice(itertools.cycle(text), args.prompt)))
    turns = {name: functools.partial(_prompt, start, feeds) for name, start in engines.items()}
    _report(f"A prompt of {args.prompt} tokens", turns, args.prompt, 0, args)
    if args.llama:
        last = tuner.compile(tuner.load_onnx(_last_logits(path), {"batch": 1})).session
        whole = run.session()(feeds)["logits"][:, -1]
        print(f"Difference of its last logits: {relative_error(last()(feeds)['last'], whole):.1g}")
        turns = {"tunebook": functools.partial(_prompt, last, feeds)}
        _report("The same, for the last logits alone", turns, args.prompt, 0, args)


def _last_logits(path: Path) -> onnx.ModelProto:
    model, make = onnx.load(path), onnx.helper
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(-1), "end"))
    model.graph.node.append(make.make_node("Gather", ["logits", "end"], ["last"], axis=1))
    model.graph.output[0].CopyFrom(
        make.make_tensor_value_info("last", onnx.TensorProto.FLOAT, None)
    )
    return model


def _report(
    what: str,
    turns: dict[str, Callable[[], float]],
    prompt: int,
    tokens: int,
    args: argparse.Namespace,
) -> None:
    if args.llama:
        turns["llama.cpp"] = functools.partial(_llama, *args.llama, prompt, tokens)
    ours, *others = alternately(turns, args.rounds)
    cells = (
        f"{speedup(ours, theirs):.2f}× {name} ({statistics.median(theirs) * 1e3:.1f} ms)"
        for name, theirs in zip([*turns][1:], others, strict=True)
    )
    print(f"{what}: {statistics.median(ours) * 1e3:.1f} ms, {', '.join(cells)}")


def _decoding(start: Callable[[], Any], text: list[int], count: int) -> float:
    next(stream := generate(start(), text))
    began = time.perf_counter()
    made = list(itertools.islice(stream, count))
    return (time.perf_counter() - began) / len(made)


def _prompt(start: Callable[[], Any], feeds: dict[str, np.ndarray]) -> float:
    start()(feeds)  # llama-bench warms up too.
    began = time.perf_counter()
    start()(feeds)
    return time.perf_counter() - began


def _llama(program: str, file: str, prompt: int, tokens: int) -> float:
    options = {"-m": file, "-p": prompt, "-n": tokens, "-r": 1, "-t": Target.host().threads}
    command = [program, "-o", "json", *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9 / (tokens or 1)


def _feeds(text: list[int]) -> dict[str, np.ndarray]:
    ids, positions = np.array([text]), np.arange(len(text))[None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def _resident() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench four_bits", description=__doc__)
    add_tuning_options(parser, seconds=180)
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_BENCH", "GGUF"), help="race it too")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=256)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""SmolLM2-135M with 4-bit weights, against ONNX Runtime on the same file and llama.cpp's Q4_0.

The model is saved, and loaded in a new process. --llama takes the program llama-bench and a GGUF
file. Build llama.cpp with GGML_NATIVE=ON, and make the file with its convert_hf_to_gguf.py and
llama-quantize. It times itself, without sampling, and gives a prompt's last logits alone.
"""

from __future__ import annotations

import functools
import itertools
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tuner
from examples.generate_text import MODEL, generate
from registry import Registry
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Count, Db, Seconds
from scripts.benchmarks.peers import llama_cpp, onnx_runtime
from tuner.backends.cpu.peaks import reading
from tuner.reference.compare import relative_error

PASSAGE = (
    "The lighthouse stood at the end of a long spit of shingle, and its keeper climbed the stairs "
    "each evening to light the lamp. In winter the road flooded, so he kept a store of oil, flour "
    "and books, and wrote down the name of every ship that passed."
)


def main(
    llama: tuple[Path, Path] | None = None,
    tokens: Count = 128,
    prompt: Count = 256,
    seconds: Seconds = 60,
    db: Db = ":memory:",
    rounds: Count = 7,
) -> None:
    from scripts.benchmarks.catalogue import files, inputs  # The new process is spared PyTorch.

    path = onnx_runtime.four_bits(exact := files.smollm2())
    sizes = {"length": [1, prompt], "past": [64], "total": [64 + prompt]}
    text = inputs.tokenizer(MODEL)(PASSAGE)["input_ids"]
    with Registry(db) as records, tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "decoder.tunebook")
        harness.tuned(tuner.load_onnx(path, {"batch": 1}), records, seconds, dims=sizes).save(saved)
        harness.in_new_process(_measure, (saved, path, exact), text, llama, tokens, prompt, rounds)


def _measure(
    files: tuple[Path, Path, Path],
    text: list[int],
    llama: tuple[Path, Path] | None,
    tokens: int,
    prompt: int,
    rounds: int,
) -> None:
    def race(label: str, turns: dict[str, Callable[[], float]], *counts: int) -> None:
        if llama:
            turns["llama.cpp"] = functools.partial(llama_cpp.seconds, *llama, *counts)
        harness.report(label, harness.self_timed(turns, rounds))

    (saved, path, exact), own = files, _resident()
    _decoding((run := tuner.load(saved)).session, text, tokens)
    print(
        f"Resident after {tokens} tokens: {(_resident() - own) / 1e6:.0f} MB beside the "
        f"interpreter's {own / 1e6:.0f}, for a file of {path.stat().st_size / 1e6:.0f} MB"
    )
    engines = {"tunebook": run.session, "ONNX Runtime": onnx_runtime.decoder(path)}
    right = onnx_runtime.decoder(exact)()(_feeds(text))["logits"]
    for name, start in engines.items():
        print(f"Error of {name}: {relative_error(start()(_feeds(text))['logits'], right):.3f}")

    turns = {name: functools.partial(_decoding, x, text[:1], tokens) for name, x in engines.items()}
    turns["only reading them"] = reading(weights := _weight_bytes(path))
    race(f"A token, with {weights / 1e6:.0f} MB of weights", turns, 0, tokens)
    feeds = _feeds(list(itertools.islice(itertools.cycle(text), prompt)))
    turns = {name: functools.partial(_prompt, start, feeds) for name, start in engines.items()}
    race(f"A prompt of {prompt} tokens", turns, prompt, 0)
    if llama:
        last = tuner.compile(tuner.load_onnx(path, {"batch": 1}, last_logits=True)).session
        ends = (start()(feeds)["logits"][:, -1] for start in (last, run.session))
        print(f"Difference of its last logits: {relative_error(*ends):.1g}")
        turns = {"tunebook": functools.partial(_prompt, last, feeds)}
        race("The same, for the last logits alone", turns, prompt, 0)


def _weight_bytes(path: Path) -> int:
    """Of the weights and scales that every token reads."""
    graph = onnx.load(path).graph
    read = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input}
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in graph.initializer if x.name in read)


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


def _feeds(text: list[int]) -> dict[str, np.ndarray]:
    ids, positions = np.array([text]), np.arange(len(text))[None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def _resident() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])

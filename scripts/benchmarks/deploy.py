"""The ways to deploy: a library for C beside Python, and our session inside other libraries.

`fastembed` needs that package. `optimum` needs sentence-transformers and optimum-onnx, with the
older transformers that those take. All schedules are the default ones.
"""

from __future__ import annotations

import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

import tuner
from registry import Target
from scripts.benchmarks import catalogue, harness
from scripts.benchmarks.catalogue import files
from scripts.benchmarks.catalogue.files import MINILM
from scripts.benchmarks.catalogue.inputs import sentence_batches, sentences
from scripts.benchmarks.harness import Count, Engine, Feeds, Names
from tests.tuner.deploy.library import Library
from tuner.measure.race import race, take_turns

# Its time for a session and a first result, without that of Python and its imports
_ONNX_RUNTIME = """
import sys, time, numpy, onnxruntime
start, options = time.monotonic(), onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
onnxruntime.InferenceSession(sys.argv[1], options).run(None, dict(numpy.load(sys.argv[2])))
print(time.monotonic() - start)
"""


def minilm(rounds: int) -> None:
    texts, batches = sentences(24), functools.partial(sentence_batches, catalogue.MINILM)
    stream = batches(texts[:8], 1) + batches(texts[8:], 8)
    _in_c(files.minilm(), {}, stream, stream[0], rounds)


def smollm2(rounds: int) -> None:
    edges = [0, *range(24, 49)]
    stream = [
        {
            "input_ids": np.arange(1000 + start, 1000 + end)[None],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
        }
        for start, end in itertools.pairwise(edges)
    ]
    names = (f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value"))
    empty = dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))
    _in_c(files.smollm2(), {"batch": 1}, stream, stream[0] | empty, rounds)


def _in_c(
    path: Path, dims: Mapping[str, int], stream: Sequence[Feeds], first: Feeds, rounds: int
) -> None:
    """`first` has all that ONNX Runtime takes for the first call. If that is more, it is state."""
    run, has_state = tuner.compile(tuner.load_onnx(path, dims)), len(first) > len(stream[0])

    def results(model: Any) -> list[np.ndarray]:
        call = model.session() if has_state else model
        return [x for feeds in stream for x in call(feeds).values()]

    with tempfile.TemporaryDirectory() as name:
        run.save(folder := Path(name), format="c")
        models = {"C": Library(folder), "Python": run}
        if not all(map(np.array_equal, *map(results, models.values()))):
            raise SystemExit("error: the library's results are not Python's")
        calls = {who: functools.partial(results, model) for who, model in models.items()}
        size = (folder / "libmodel.so").stat().st_size / 1e6
        harness.report(f"  the same bits from {size:.1f} MB", race(calls, rounds=rounds, turn=0.3))
        inputs = [stream[0][name] for name in run.model.inputs if name in stream[0]]
        _starting(folder, ["--session"] * has_state, inputs, path, first, rounds)


def _starting(
    folder: Path, options: list[str], inputs: list[Any], path: Path, first: Feeds, rounds: int
) -> None:
    build = ["cc", "example.c", "-o", "example", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(build, cwd=folder, check=True)
    np.savez(folder / "feeds.npz", **first)
    for n, array in enumerate(inputs):
        np.save(folder / f"{n}.npy", array)

    def process(*command: object) -> tuple[float, float]:
        start = time.monotonic()
        said = subprocess.check_output(list(map(str, command)), cwd=folder)
        return time.monotonic() - start, float(said or 0)

    given = (f"{n}.npy" for n in range(len(inputs)))
    peer = sys.executable, "-c", _ONNX_RUNTIME, path, "feeds.npz", Target.host().threads
    turns = {"ours": ("./example", *options, *given), "theirs": peer}
    taken = take_turns({x: functools.partial(process, *turns[x]) for x in turns}, rounds)
    (ours, _), (whole, own) = (zip(*each, strict=True) for each in taken.values())
    times = {"C": ours, "ONNX Runtime": whole, "that without Python's start": own}
    harness.report("  a process with one result", times)


def fastembed(rounds: int) -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(MINILM), 384)
    folder = snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
    theirs, ours = (TextEmbedding(MINILM, specific_model_path=folder) for _ in range(2))
    ours.model.model = tuner.InferenceSession(ours.model.model._model_path, skip_padding=True)
    _embedding(lambda x: list(ours.embed(x)), lambda x: list(theirs.embed(x)), rounds)


def optimum(rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    folder = snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])
    theirs, ours = (SentenceTransformer(folder, backend="onnx") for _ in range(2))
    inner = ours[0].auto_model
    inner.session = tuner.InferenceSession(inner.session._model_path, skip_padding=True)
    _embedding(ours.encode, theirs.encode, rounds)


def _embedding(ours: Engine, theirs: Engine, rounds: int) -> None:
    texts, engines = sentences(64), {"tunebook": ours, "ONNX Runtime": theirs}
    harness.compare("  one sentence a call", engines, [[x] for x in texts[:16]], rounds, 0.2)
    harness.compare("  64 sentences a call", engines, [texts], rounds, 0.2)


PARTS = {each.__name__: each for each in (minilm, smollm2, fastembed, optimum)}


def main(only: Names = tuple(PARTS), rounds: Count = 7) -> None:
    for name, part in harness.chosen(only, PARTS).items():
        print(name, flush=True)
        part(rounds)

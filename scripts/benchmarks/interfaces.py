"""Each way to run a model in float32, on its smallest input and its largest, beside its peers.

Files and exported modules race the fastest of ONNX Runtime, OpenVINO and CTranslate2.
`torch.compile` races the fastest of eager PyTorch and Inductor, whose weights are frozen when ours
are. `session` generates text with DistilGPT2. Nothing is tuned, but --db may hold records.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tuner
from examples import generate_text
from registry import Registry, dispatch
from scripts.benchmarks import harness
from scripts.benchmarks.cache import cached
from scripts.benchmarks.catalogue import PRETRAINED, Network, files, inputs
from scripts.benchmarks.catalogue.held_out import GPT2, HELD_OUT
from scripts.benchmarks.catalogue.modules import from_transformers
from scripts.benchmarks.harness import Count, Db, Engine, Feeds, Names
from scripts.benchmarks.peers import ctranslate2, inductor, onnx_runtime, openvino
from tests.tuner.deploy.library import Library
from tuner.cli.output import duration
from tuner.measure.race import speedup

_EXACT = "ONNX Runtime"
_RUNTIMES = (_EXACT, "OpenVINO", "CTranslate2")
_RIVALS = {
    "torch.compile": ("eager", "Inductor"),
    "torch.compile, frozen": ("eager", "frozen Inductor"),
}
_NEW_TOKENS = 24


def main(only: Names = (*HELD_OUT, "session"), db: Db = ":memory:", rounds: Count = 5) -> None:
    gains: dict[tuple[str, str], list[float]] = defaultdict(list)
    with Registry(db) as records, torch.no_grad():
        for name, network in harness.chosen(
            only, HELD_OUT | PRETRAINED | {"session": None}
        ).items():
            with tempfile.TemporaryDirectory() as folder, dispatch(records):
                ours, peers, ends = _model(network, Path(folder)) if network else _decoder()
                for size, given in zip(("small", "large"), ends, strict=True):
                    print(f"{name}, {size}", flush=True)
                    for way, gain in _race(ours, peers, given, rounds):
                        gains[way, size].append(gain)
    for (way, size), each in gains.items():
        mean = statistics.geometric_mean(each)
        print(f"{way}, {size}: {mean:.2f}× in geometric mean, and {min(each):.2f}× at worst")


def _race(
    ours: Mapping[str, Engine], peers: Mapping[str, Engine], given: Any, rounds: int
) -> Iterator[tuple[str, float]]:
    engines = {**ours, **peers}
    harness.require_same({who: harness.arrays(x(given))[0] for who, x in engines.items()}, _EXACT)
    times = harness.timed(engines, [given], rounds)
    for way in ours:
        rivals = (x for x in _RIVALS.get(way, _RUNTIMES) if x in peers)
        gain, rival = min((speedup(times[way], times[x]), x) for x in rivals)
        own, theirs = (duration(statistics.median(times[x])) for x in (way, rival))
        print(f"  {way}: {own}; {gain:.2f}× {rival} ({theirs})", flush=True)
        yield way, gain


def _model(
    network: Network, folder: Path
) -> tuple[dict[str, Engine], dict[str, Engine], Sequence[Feeds]]:
    """Our ways, the peers, and the two inputs."""
    path, stream = network.file(), network.inputs()
    ends = [pick(stream, key=lambda x: sum(y.size for y in x.values())) for pick in (min, max)]
    run = tuner.compile(tuner.load_onnx(path))
    run.save(folder / "model.tunebook")
    run.save(folder / "c", format="c")
    ours = {
        "load_onnx": run,
        "saved file": tuner.load(folder / "model.tunebook"),
        "C": Library(folder / "c"),
        "InferenceSession": functools.partial(tuner.InferenceSession(path).run, None),
    }
    peers = {_EXACT: onnx_runtime.engine(path), "OpenVINO": openvino.engine(path)}
    if network.ctranslate2 and ctranslate2.precisions():
        peers["CTranslate2"] = network.ctranslate2("float32")
    if network.module:
        module, (example, named) = network.module(), files.for_export(stream[0], network.axes)
        model = tuner.from_torch(module, example, pytree.tree_map_only(str, _dynamic, named))
        exported = tuner.compile(model)
        ours["from_torch"] = lambda x: exported(dict(zip(model.inputs, x.values(), strict=True)))
        for who, compiled in _compiled(module).items():
            (ours if who in _RIVALS else peers)[who] = engine = _on_tensors(compiled)
            for feeds in ends:  # The second size makes PyTorch capture a graph for all sizes.
                engine(feeds)
    return ours, peers, ends


def _dynamic(_: str) -> Any:
    return torch.export.Dim.DYNAMIC


def _compiled(module: torch.nn.Module) -> dict[str, Any]:
    torch.compiler.reset()
    return {
        "torch.compile": torch.compile(module, backend="tunebook"),
        "torch.compile, frozen": torch.compile(
            module, backend="tunebook", options={"freeze": True}
        ),
        **inductor.rivals(module),
    }


def _on_tensors(module: Any) -> Engine:
    return lambda feeds: module(*map(torch.from_numpy, feeds.values()))


def _decoder() -> tuple[dict[str, Engine], dict[str, Engine], Sequence[list[int]]]:
    """Engines from a prompt to the tokens after it, and two prompts."""
    module = from_transformers("AutoModelForCausalLM", GPT2)
    path = cached("distilgpt2-cache", lambda path: generate_text.export(module(), path))
    tokenizer = inputs.tokenizer(GPT2)
    text = tokenizer(" ".join(inputs.sentences(40)))["input_ids"]

    def greedy(start: Any) -> Engine:
        def run(prompt: list[int]) -> np.ndarray:
            tokens = generate_text.generate(start(), prompt)
            return np.array(list(itertools.islice(tokens, _NEW_TOKENS)))

        return run

    ours = {"session": greedy(tuner.compile(tuner.load_onnx(path, last_logits=True)).session)}
    peers = {_EXACT: greedy(onnx_runtime.decoder(path))}
    if ctranslate2.precisions():
        peers["CTranslate2"] = ctranslate2.greedy(GPT2, tokenizer, _NEW_TOKENS)
    return ours, peers, (text[:8], text[:400])

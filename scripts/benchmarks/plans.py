"""Plans against the fastest peer whose error is within the same budget, on real inputs.

Each network is tuned once, at the first budget, on half of its inputs. Errors are the largest on
the other half, and times are from some of that. It needs scikit-image and espeak-ng. NNCF and
CTranslate2 take part if they are installed.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.util
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks import padding, quantized_files, speech
from scripts.benchmarks.networks import Feeds
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.peers import nncf, openvino
from scripts.benchmarks.plans_networks import NETWORKS, SENTENCES
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.cli.output import duration
from tuner.reference.compare import output_error

_Engine = Callable[[Feeds], np.ndarray]
_TIMED_SECONDS = 0.25


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime", "openvino"))
    gains = defaultdict[float, list[float]](list)
    with registry_in_scratch(args) as (db, _):
        for name in args.networks or NETWORKS:
            for budget, gain in _race(name, db, args).items():
                gains[budget].append(gain)
    for budget, each in gains.items():
        print(f"At {budget}: {statistics.geometric_mean(each):.2f}× in geometric mean")


def _race(name: str, db: Registry, args: argparse.Namespace) -> dict[float, float]:
    path, inputs = NETWORKS[name].file(), NETWORKS[name].inputs()
    samples, unseen = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    if args.seconds:
        started, model = time.monotonic(), tuner.load_onnx(path, max_error=args.budgets[0])
        tuner.tune(model, db, samples=samples, seconds=args.seconds, seed=0, progress=args.verbose)
        print(f"{name}: tuned for {time.monotonic() - started:.0f} s")
    with dispatch(db):
        ours = {x: tuner.compile(tuner.load_onnx(path, max_error=x)) for x in (None, *args.budgets)}
    engines = {f"tunebook at {x}": functools.partial(_first, run) for x, run in ours.items()}
    engines |= (peers := dict(_peers(name, path, samples, args.control)))
    results = {who: list(map(call, unseen)) for who, call in engines.items()}
    errors = {who: max(map(output_error, x, results["ONNX Runtime"])) for who, x in results.items()}

    started = time.perf_counter()
    engines["ONNX Runtime"](unseen[0])
    stream = unseen[: int(_TIMED_SECONDS / (time.perf_counter() - started)) + 1]
    times = race(
        {who: lambda x=x: list(map(x, stream)) for who, x in engines.items()}, rounds=args.rounds
    )
    for who, each in times.items():
        print(
            f"  {who}: {duration(statistics.median(each) / len(stream))}, error {errors[who]:.2g}"
        )
    gains = {}
    for budget in args.budgets:
        own = f"tunebook at {budget}"
        gains[budget], rival = min(
            (speedup(times[own], times[x]), x) for x in peers if errors[x] <= budget
        )
        kept = _kept(name, [engines[own], engines["ONNX Runtime"]], unseen)
        print(
            f"{name} at {budget}: {gains[budget]:.2f}× {rival}, error {errors[own]:.2g}{kept}",
            flush=True,
        )
    for stored in db.models(path.stem):
        points = ((x.plan.error, (x.plan.before or 0) / (x.seconds or 1)) for x in stored.plans)
        print("  frontier:", ", ".join(f"{gain:.2f}× at {error:.2g}" for error, gain in points))
    return gains


def _first(call: Callable[[Feeds], Any], feeds: Feeds) -> np.ndarray:
    results = call(feeds)
    return np.asarray(next(iter(results.values() if isinstance(results, dict) else results)))


def _peers(
    name: str, path: Path, samples: Sequence[Feeds], controlled: Sequence[float]
) -> Iterator[tuple[str, _Engine]]:
    threads, is_transformer = Target.host().threads, NETWORKS[name].is_transformer

    def in_runtime(file: Path) -> _Engine:
        return functools.partial(_first, functools.partial(onnx_runtime(file, threads).run, None))

    def in_openvino(file: Path, as_it_comes: bool = True) -> _Engine:
        return functools.partial(_first, openvino.compiled(file, threads, as_it_comes))

    yield "ONNX Runtime", (exact := in_runtime(path))
    if is_transformer:
        yield "ONNX Runtime, int8", in_runtime(quantized_files.dynamic(path.stem, lambda: path))
    else:
        yield (
            "ONNX Runtime, int8",
            in_runtime(quantized_files.static(f"{name}-real", lambda: path, samples)),
        )
    yield "OpenVINO", in_openvino(path, as_it_comes=False)
    if "avx512bf16" in Target.host().extensions:
        yield "OpenVINO, bfloat16", in_openvino(path)
    right = functools.cache(lambda n: exact(samples[n]))
    for budget in (None, *controlled) if importlib.util.find_spec("nncf") else ():
        file = nncf.quantized(
            path, samples, is_transformer, budget, lambda n, x: output_error(x, right(n))
        )
        yield "NNCF" + f" controlled to {budget}" * bool(budget), in_openvino(file)
    if importlib.util.find_spec("ctranslate2") and name in ("minilm", "whisper"):
        for precision in importlib.import_module("ctranslate2").get_supported_compute_types(
            "cpu"
        ) - {"int8"}:
            engine = (
                _whisper(precision)
                if name == "whisper"
                else padding.ctranslate2(padding.CHECKPOINTS[name], None, precision)["CTranslate2"]
            )
            yield f"CTranslate2, {precision}", engine


def _whisper(precision: str) -> _Engine:
    library = importlib.import_module("ctranslate2")
    with tempfile.TemporaryDirectory() as folder:
        library.converters.TransformersConverter("openai/whisper-tiny").convert(folder, force=True)
        model = library.models.Whisper(
            folder, compute_type=precision, intra_threads=Target.host().threads
        )
    return lambda x: np.array(model.encode(library.StorageView.from_array(x["spectrum"])))


def _kept(name: str, engines: Sequence[_Engine], unseen: Sequence[Feeds]) -> str:
    """What its users would notice."""
    if name == "whisper":
        import torch
        from transformers import WhisperForConditionalGeneration

        whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
        a, b = ([speech.tokens(whisper, torch.from_numpy(f(x))) for x in unseen] for f in engines)
        return f", {sum(map(list.__eq__, a, b))} of {len(a)} transcripts the same"
    if name not in padding.CHECKPOINTS:
        return ""

    texts = sorted({*padding.sentences(800)} - {*padding.sentences(SENTENCES)}, key=len)

    def neighbours(engine: _Engine) -> np.ndarray:
        x = np.concatenate(list(map(engine, padding.batches(name, texts, 16))))
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        return np.asarray(np.argsort(-x @ x.T)[:, 1])

    share = np.mean(np.equal(*map(neighbours, engines)))
    return f", {share:.1%} of {len(texts)} nearest neighbours the same"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench plans", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=NETWORKS)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.03, 0.005])
    parser.add_argument("--control", type=float, nargs="*", default=[0.03], help="budgets for NNCF")
    parser.add_argument("--verbose", action="store_true", help="show the search")
    add_tuning_options(parser, seconds=180, rounds=5)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""Plans against the fastest peer whose error is within the same budget, on real inputs.

Each network is tuned once, at the first budget, on half of its inputs. Errors are the largest on
the other half, and times are from some of that. It needs scikit-image and espeak-ng. NNCF and
CTranslate2 take part if they are installed. --control has the budgets for NNCF's accuracy control,
which takes a quarter of an hour for each network. --verbose shows the search.
"""

from __future__ import annotations

import functools
import importlib.util
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path

import tuner
from registry import Registry, Target
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import PRETRAINED, Network
from scripts.benchmarks.catalogue.held_out import HELD_OUT
from scripts.benchmarks.harness import Count, Db, Engine, Errors, Feeds, Names, Seconds
from scripts.benchmarks.peers import ctranslate2, nncf, onnx_runtime, openvino
from tuner.cli.output import duration
from tuner.measure.race import speedup
from tuner.reference.compare import output_error

_EXACT = "ONNX Runtime"
_ROUNDING = 1e-4  # The error that a peer may have and still count as float32
_TIMED_SECONDS = 0.25


def main(
    only: Names = tuple(HELD_OUT),
    budgets: Errors = (0.03, 0.005),
    control: Errors = (),
    seconds: Seconds = 180,
    db: Db = ":memory:",
    rounds: Count = 5,
    verbose: bool = False,
) -> None:
    gains = []
    with Registry(db) as records:
        for name, network in harness.chosen(only, HELD_OUT | PRETRAINED).items():
            path, inputs = network.file(), network.inputs()
            samples, unseen = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
            if seconds and budgets:
                started, model = time.monotonic(), tuner.load_onnx(path, max_error=budgets[0])
                options = {"samples": samples, "seed": 0, "progress": verbose}
                tuner.tune(model, records, seconds=seconds, **options)
                print(f"{name}: tuned for {time.monotonic() - started:.0f} s")
            ours = {
                x: _first(harness.tuned(tuner.load_onnx(path, max_error=x), records, 0))
                for x in (None, *budgets)
            }
            peers = {who: _first(x) for who, x in _peers(name, network, path, samples, control)}
            gains.append(_race(name, network, ours, peers, unseen, rounds))
            for stored in records.models(path.stem):
                points = (
                    f"{(x.plan.before or 0) / (x.seconds or 1):.2f}× at {x.plan.error:.2g}"
                    for x in stored.plans
                )
                print("  frontier:", ", ".join(points))
    for budget in (None, *budgets):
        mean = statistics.geometric_mean(each[budget] for each in gains)
        print(f"At {budget or 'float32'}: {mean:.2f}× in geometric mean")


def _race(
    name: str,
    network: Network,
    ours: dict[float | None, Engine],
    peers: dict[str, Engine],
    unseen: Sequence[Feeds],
    rounds: int,
) -> dict[float | None, float]:
    """For each budget, our speed against the fastest peer that keeps to it."""
    engines = {f"tunebook at {budget or 'float32'}": x for budget, x in ours.items()} | peers
    results = {who: list(map(engine, unseen)) for who, engine in engines.items()}
    errors = {who: max(map(output_error, x, results[_EXACT])) for who, x in results.items()}
    one = timeit.timeit(lambda: peers[_EXACT](unseen[0]), number=1)
    times = harness.timed(engines, unseen[: int(_TIMED_SECONDS / one) + 1], rounds)
    for who, each in times.items():
        print(f"  {who}: {duration(statistics.median(each))}, error {errors[who]:.2g}")
    gains = {}
    for budget in ours:
        own, allowed = f"tunebook at {budget or 'float32'}", budget or _ROUNDING
        rivals = ((speedup(times[own], times[x]), x) for x in peers if errors[x] <= allowed)
        gains[budget], rival = min(rivals)
        cells = [f"{name}, {own}: {gains[budget]:.2f}× {rival}", f"error {errors[own]:.2g}"]
        if network.quality and budget:
            cells.append(network.quality(ours[budget], peers[_EXACT], unseen))
        print(*cells, sep=", ", flush=True)
    return gains


def _first(engine: Engine) -> Engine:
    return lambda feeds: harness.arrays(engine(feeds))[0]


def _peers(
    name: str, network: Network, path: Path, samples: Sequence[Feeds], control: Sequence[float]
) -> Iterator[tuple[str, Engine]]:
    """Those that can run the network. The others say why not."""
    yield _EXACT, (exact := onnx_runtime.engine(path))
    right = functools.cache(lambda n: exact(samples[n])[0])

    def in_int8() -> Engine:
        if network.is_transformer:
            return onnx_runtime.engine(onnx_runtime.dynamic_int8(path))
        return onnx_runtime.engine(onnx_runtime.static_int8(f"{name}-real", path, samples))

    def by_nncf(budget: float | None) -> Engine:
        file = nncf.quantized(
            path, samples, network.is_transformer, budget, lambda n, x: output_error(x, right(n))
        )
        return openvino.engine(file, as_it_comes=True)

    makers = {"ONNX Runtime, int8": in_int8, "OpenVINO": functools.partial(openvino.engine, path)}
    if "avx512bf16" in Target.host().extensions:
        makers["OpenVINO, bfloat16"] = functools.partial(openvino.engine, path, as_it_comes=True)
    for budget in (None, *control) if importlib.util.find_spec("nncf") else ():
        label = f"NNCF controlled to {budget}" if budget else "NNCF"
        makers[label] = functools.partial(by_nncf, budget)
    for precision in ctranslate2.precisions() if network.ctranslate2 else ():
        makers[f"CTranslate2, {precision}"] = functools.partial(network.ctranslate2, precision)
    for who, make in makers.items():
        try:
            (engine := make())(samples[0])
        except Exception as error:
            print(f"  {who} cannot run it: {str(error).strip().splitlines()[0]}")
        else:
            yield who, engine

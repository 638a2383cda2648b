"""What a minute of tuning buys a whole model, and how well its records add up to its time.

Like the records' and the roofline's, that time is of the quietest round.
"""

from __future__ import annotations

import argparse
import functools
import statistics

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks.networks import FAMILIAR
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.backends.cpu.peaks import roofline
from tuner.build import made_up
from tuner.cli.commands.bench_model import layer_rows, print_layers
from tuner.cli.output import duration


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench payoff", description=__doc__)
    parser.add_argument("--network", dest="networks", action="append", choices=FAMILIAR)
    parser.add_argument("--precision", action="append", choices=("float32", "int8"))
    parser.add_argument("--seconds", type=float, default=60, help="for each model")
    parser.add_argument("--layers", action="store_true", help="print each layer's time")
    args = parser.parse_args()
    print(describe_machine())
    gains = [
        _gain(name, precision, args)
        for precision in args.precision or ("float32", "int8")
        for name in args.networks or FAMILIAR
    ]
    print(f"Geometric mean: {statistics.geometric_mean(gains):.2f}× the defaults")


def _gain(name: str, precision: str, args: argparse.Namespace) -> float:
    network = FAMILIAR[name]
    sizes = network.fixed or {"batch_size": 1, "sequence_length": 128}
    model = tuner.load_onnx((network.quantized if precision == "int8" else network.single)(), sizes)
    with Registry(":memory:") as db:
        results = tuner.tune(model, db, seconds=args.seconds, seed=0, progress=False)
        with dispatch(db):
            tuned = tuner.compile(model)
    feeds = made_up.inputs(default := tuner.compile(model), {})
    calls = {"tuned": functools.partial(tuned, feeds), "default": functools.partial(default, feeds)}
    times = race(calls, rounds=25, turn=0.06)
    seconds, gain = min(times["tuned"]), speedup(*times.values())
    recorded = sum(x.best.seconds * x.task.weight for x in results if x.best)
    schedules = [row.resolution.schedule for row in tuned.profile(feeds, runs=1)]
    peaks = (roofline(Target.host()) for _ in range(5))
    least = min(sum(each.seconds(x, model.footprint) for x in schedules) for each in peaks)
    print(
        f"{name} in {precision}: {duration(seconds)}, {gain:.2f}× the defaults after "
        f"{sum(x.trials for x in results)} trials, {least / seconds:.0%} of the roofline; "
        f"its records add up to {recorded / seconds:.0%} of its time",
        flush=True,
    )
    if args.layers:
        print_layers(layer_rows(tuned, feeds, 30))
    return gain


if __name__ == "__main__":
    main()

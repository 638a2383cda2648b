"""Do stored relatives shorten a search? Ten workloads, each alone and with its family stored.

Each program is measured once, and its time is shared by every search. A search's leaders after 4,
8, … trials then race afresh, so that luck favours none.
"""

from __future__ import annotations

import argparse
import statistics

from registry import Registry, Task
from scripts.benchmarks.race import describe_machine
from scripts.benchmarks.search import Memo, search
from tuner.measure.measurer import Measurer
from tuner.search.fingerprint import fingerprint

_CONV = "conv2d(f32[1,{0},{1},{1}], const.f32[{2},{0},{3},{3}], padding={4}, stride={5})"
FAMILIES = [
    [_CONV.format(c, n, c, 3, 1, 1) for c, n in ((32, 40), (64, 28), (96, 20), (128, 14))],
    [
        f"conv2d(f32[1,{c},{n},{n}], const.f32[{c},1,3,3], padding=1, groups={c})"
        for c, n in ((72, 56), (120, 28), (240, 28))
    ],
    [f"matmul(f32[{b},{n},64], f32[{b},64,{n}])" for b, n in ((12, 77), (8, 128), (6, 197))],
]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench relatives", description=__doc__)
    parser.add_argument("--trials", type=int, default=32, help="alone; with relatives, half")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print(describe_machine("lightgbm"))
    print(f"Speed over the default: alone after {args.trials // 2} trials and after {args.trials},")
    print(f"then with relatives after {args.trials // 4} and after {args.trials // 2}")
    with Measurer() as measurer:
        rows = [row for family in FAMILIES for row in _family(family, Memo(measurer), args)]
    _show("geometric mean", [statistics.geometric_mean(x) for x in zip(*rows, strict=True)])


def _family(specs: list[str], memo: Memo, args: argparse.Namespace) -> list[list[float]]:
    stocks, rows = {spec: Registry(":memory:") for spec in specs}, []
    for spec, stock in stocks.items():
        search(Task(spec), stock, memo, 2 * args.trials, seed=-1)
    for spec in specs:
        leaders = []
        for seed in range(args.seeds):
            with Registry(":memory:") as empty, Registry(":memory:") as stocked:
                for other in (x for name, x in stocks.items() if name != spec):
                    stocked.merge([*other.definitions()], other.runs(), [*other.find(retired=True)])
                for db, trials in ((empty, args.trials), (stocked, args.trials // 2)):
                    tried = search(Task(spec), db, memo, trials, seed)
                    leaders += [memo.fastest(tried[:n], 1)[0] for n in (trials // 2, trials)]
        field = {fingerprint(x): x for x in (tried[0], *leaders)}
        ratios = dict(zip(field, memo.ratios(list(field.values())), strict=True))
        gains = [1 / ratios[fingerprint(leader)] for leader in leaders]
        rows.append([statistics.geometric_mean(gains[n::4]) for n in range(4)])
        _show(spec, rows[-1])
    return rows


def _show(label: str, row: list[float]) -> None:
    print(*(f"{gain:6.3f}×" for gain in row), label, flush=True)


if __name__ == "__main__":
    main()

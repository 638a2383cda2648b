"""A Numba kernel with a block size. Run it twice: the second run tries nothing.

python examples/tunable_numba.py [REGISTRY]
"""

import sys

import numba
import numpy as np

import tuner
from registry import Registry, dispatch


@tuner.tunable(
    space={"rows": [1, 8, 32, 128], "columns": [4096, 8, 32, 128]},
    reference=lambda x, out: x.T,
)
@numba.njit
def transpose(x, out, rows, columns):
    for top in range(0, x.shape[0], rows):
        for left in range(0, x.shape[1], columns):
            for i in range(top, min(top + rows, x.shape[0])):
                for j in range(left, min(left + columns, x.shape[1])):
                    out[j, i] = x[i, j]


if __name__ == "__main__":
    x = np.random.default_rng(0).random((1024, 1024), np.float32)
    out = np.empty_like(x)
    with Registry(sys.argv[1] if sys.argv[1:] else "tunebook.db") as db, dispatch(db):
        result = transpose.tune(db, x, out, trials=12)
        print(f"{result.new_trials} new trials, {result.speedup:.1f}× the default")
        transpose(x, out)
        print(transpose.resolve(x, out).explain())
    assert (out == x.T).all()

"""A Triton kernel with one decorator changed. Without a GPU, set TRITON_INTERPRET=1.

python examples/tunable_triton.py [REGISTRY]
"""

import sys

import torch
import triton
import triton.language as tl

import tuner
from registry import Registry, dispatch


@tuner.triton_autotune(
    configs=[triton.Config({"BLOCK": n}, num_warps=w) for n, w in ((256, 2), (1024, 4), (2048, 8))],
    key=["n"],
)
@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < n
    tl.store(total + places, tl.load(total + places, inside) + tl.load(x + places, inside), inside)


if __name__ == "__main__":
    x = torch.rand(3000, device="cuda" if torch.cuda.is_available() else "cpu")
    total = torch.ones_like(x)
    db = Registry(sys.argv[1] if sys.argv[1:] else "tunebook.db")
    with db, dispatch(db, on_miss=tuner.tune_on_miss(db)):  # In production, without on_miss.
        accumulate[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
        print(accumulate.resolve(x, total, len(x)).explain())
    assert torch.equal(total, x + 1)

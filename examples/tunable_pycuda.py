"""A CUDA kernel whose source and block depend on its configuration. It needs nvcc and a GPU.

python examples/tunable_pycuda.py [REGISTRY]
"""

import functools
import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401
from pycuda import gpuarray
from pycuda.compiler import SourceModule

import tuner
from registry import Registry, dispatch

SOURCE = """
extern "C" __global__ void add(const float* x, const float* y, float* out, int n) {
    for (int k = 0; k < %d; ++k) {
        int i = (blockIdx.x * %d + k) * blockDim.x + threadIdx.x;
        if (i < n) out[i] = x[i] + y[i];
    }
}"""


@functools.cache
def compiled(each):
    return SourceModule(SOURCE % (each, each), no_extern_c=True).get_function("add")


@tuner.tunable(
    space={"threads": [256, 64, 1024], "each": [1, 2, 4]},
    reference=lambda x, y, out: x.get() + y.get(),
)
def add(x, y, out, *, threads, each):
    blocks = -(-x.size // (threads * each))
    compiled(each)(x, y, out, np.int32(x.size), block=(threads, 1, 1), grid=(blocks, 1))


if __name__ == "__main__":
    x, y, out = map(gpuarray.to_gpu, np.random.default_rng(0).random((3, 100_003), np.float32))
    with Registry(sys.argv[1] if sys.argv[1:] else "tunebook.db") as db, dispatch(db):
        add.tune(db, x, y, out, trials=9)
        add(x, y, out)
        print(add.resolve(x, y, out).explain())
    assert (out.get() == x.get() + y.get()).all()

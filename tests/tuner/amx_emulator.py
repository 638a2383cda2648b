"""AMX's instructions in NumPy, for machines that lack them. Kernels call back into this module."""

import collections
import ctypes
import functools
import re
import struct
import threading

import ml_dtypes
import numpy as np

_FIELDS = {"tdpbusd": ("u1", "i1"), "tdpbsud": ("i1", "u1"), "tdpbf16ps": [ml_dtypes.bfloat16] * 2}
_TYPES = {"i8": ctypes.c_int8, "i64": ctypes.c_int64, "ptr": ctypes.c_void_p}


class Tiles:
    """One thread's registers. A fault is an exception, which pytest reports as unraisable."""

    def __init__(self):
        self.configuration, self.held = bytes(64), {}

    def sttilecfg(self, address):
        ctypes.memmove(address, self.configuration, 64)

    def ldtilecfg(self, address):
        self.configuration = ctypes.string_at(address, 64)
        palette, *sizes = struct.unpack("<B15x16H16B", self.configuration)
        shapes = enumerate(zip(sizes[16:], sizes[:16], strict=True))
        self.held = {n: np.zeros(shape, "u1") for n, shape in shapes if palette and any(shape)}
        assert all(n < 8 and x.shape[0] <= 16 and x.shape[1] <= 64 for n, x in self.held.items())

    def tilezero(self, tile):
        self.held[tile][...] = 0

    def tileloadd64(self, tile, address, stride):
        for n, row in enumerate(self.held[tile]):
            row[:] = np.frombuffer(ctypes.string_at(address + n * stride, row.size), "u1")

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        for n, row in enumerate(self.held[tile]):
            ctypes.memmove(address + n * stride, row.tobytes(), row.size)

    def multiply(self, name, total, *factors):
        dtype = "f4" if "bf16" in name else "i4"
        a, b = (
            self.held[tile].view(field).astype(dtype)
            for tile, field in zip(factors, _FIELDS[name], strict=True)
        )
        sums = self.held[total].view(dtype)
        terms = a.shape[1] // len(b)
        columns = b.reshape(len(b), sums.shape[1], terms).swapaxes(1, 2).reshape(-1, sums.shape[1])
        with np.errstate(all="ignore"):
            sums += (a[:, :, None] * columns).sum(1, dtype)


THREADS = collections.defaultdict(Tiles)


@functools.cache
def _callback(name, types):
    def run(*args):
        tiles = THREADS[threading.get_ident()]
        tiles.multiply(name, *args) if name in _FIELDS else getattr(tiles, name)(*args)

    return ctypes.CFUNCTYPE(None, *(_TYPES[each] for each in types.split(", ")))(run)


def emulated(source):
    for name, types in re.findall(r"declare void @llvm\.x86\.(\w*tile\w+|tdp\w+)\((.*)\)", source):
        address = ctypes.cast(_callback(name, types), ctypes.c_void_p).value
        pointer = f"inttoptr (i64 {address} to ptr)"
        source = source.replace(f"call void @llvm.x86.{name}(", f"call void {pointer}(")
    return source

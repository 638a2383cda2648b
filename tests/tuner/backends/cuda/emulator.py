"""Runs CUDA C on the host, with g++ and one fiber a thread. It says nothing about speed."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

HEADER = Path(__file__).with_name("emulator.h")
FAULTS = {
    1: "threads that must wait together did not",
    2: "an index is outside its shared or local array",
    3: "a misaligned access",
    4: "an assumption is false",
    5: "no GPU takes a launch of that size",
}
_FLAGS = "-std=c++17 -shared -fPIC -pipe -w -fvisibility=hidden -fno-strict-aliasing"
_FLAGS += " -fcf-protection=none -fno-exceptions -fsanitize=bounds,alignment -nodefaultlibs"
_FLAGS += " -frounding-math"  # Otherwise g++ takes 0.0 - (double)n for a negation.


class EmulatorFault(AssertionError):
    pass


def build(source, path, optimize="-O1"):
    """Compile CUDA text to the shared library `path`, and return the path.

    For each `extern "C" __global__` kernel NAME the library exports

        int emulate_NAME(const unsigned grid[3], const unsigned block[3],
                         unsigned dynamic_shared_bytes, void** params);

    `params` is as for cuLaunchKernel: `params[i]` points at the value of parameter i, and device
    pointers are host pointers. The result is 0 or a key of FAULTS. `void
    emulator_set_reversed(int)` runs blocks and threads from last to first. One library runs one
    launch at a time. Global memory is not checked: put it between guard pages.
    """
    kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\(", source)
    source = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\];", r"\1* const \2 = (\1*)emulator::pool;", source
    )
    text = "\n".join([source, *(f"ENTRY({name})" for name in kernels)])
    command = ["g++", *_FLAGS.split(), optimize, "-include", str(HEADER), "-o", str(path)]
    done = subprocess.run(
        [*command, "-x", "c++", "-", "-lm", "-lc"], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return path


class Library:
    """The kernels of some CUDA text, to launch on NumPy arrays."""

    def __init__(self, source, optimize="-O0"):
        with tempfile.TemporaryDirectory(prefix="tunebook-emulator-") as folder:
            self._library = ctypes.CDLL(str(build(source, Path(folder, "kernels.so"), optimize)))

    def launch(self, symbol, grid, block, shared_bytes, arrays, reverse=False):
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        params = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        grid, block = ((ctypes.c_uint * 3)(*sizes) for sizes in (grid, block))
        self._library.emulator_set_reversed(reverse)
        if fault := self._library[f"emulate_{symbol}"](grid, block, shared_bytes, params):
            raise EmulatorFault(f"{symbol}: {FAULTS[fault]}")

    def close(self):
        """Unload it: the fibers' stacks are large."""
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._library._handle))
        del self._library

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
    6: "the tensor cores read a copy that no fence has published",
}
_FLAGS = "-std=c++17 -shared -fPIC -pipe -w -fvisibility=hidden -fno-strict-aliasing"
_FLAGS += " -fcf-protection=none -fno-exceptions -fsanitize=bounds,alignment -nodefaultlibs"
_FLAGS += " -frounding-math"  # Otherwise g++ takes 0.0 - (double)n for a negation.
_COUNTING = "-DCOUNT_BANKS -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
_ASM = re.compile(r'asm(?: volatile)?\("([^"]*)"(.*?)\);', re.DOTALL)


class EmulatorFault(AssertionError):
    pass


def _call_for(statement):
    """An asm statement as a call of `emulator_ptx.h`, with the operands that its text names."""
    opcode, _, listed = statement[1].rstrip(";").partition(" ")
    found = re.findall(r'"([=+]?)\w"\((.*?)\)\s*(?=, "|:|$)', statement[2], re.DOTALL)
    parts = opcode.split(".")

    def operand(text):
        if not text.startswith("{"):
            return re.sub(r"%(\d+)", lambda n: f"({found[int(n[1])][1]})", text.strip("[]"))
        group = (found[int(n)] for n in re.findall(r"\d+", text))
        return "{" + ", ".join("&" * bool(written) + value for written, value in group) + "}"

    operands = [operand(text) for text in re.findall(r"\{.*?\}|[^,\s]+", listed)]
    types = [f"ptx::{part}" for part in parts]
    match parts:
        case [""]:
            return ";"
        case ["cp", "async", "ca" | "cg", *_]:
            name = "cp_async"
        case ["ldmatrix", *rest]:
            name, operands = "ldmatrix", [str(int("trans" in rest)), *operands]
        case ["mma", *_]:
            name, operands = "mma", [*types[-3:-1], *operands]
        case ["wgmma", "mma_async", *_]:
            name = f"wgmma<{', '.join(types[-2:])}>"
        case ["dp4a", *_]:
            name, operands = "dp4a", [*types[1:], *operands]
        case ["cvt", *_]:
            name = "cvt"
        case _:
            name = "_".join(parts[: 2 if parts[0] == "wgmma" else 3])
    return f"ptx::{name}({', '.join(operands)});"


def build(source, path, optimize="-O1", counting=False):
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
        r"extern __shared__ (?:__align__\(\d+\) )?(\w+) (\w+)\[\];",
        r"\1* const \2 = (\1*)emulator::pool;",
        source,
    )
    text = "\n".join([_ASM.sub(_call_for, source), *(f"ENTRY({name})" for name in kernels)])
    command = ["g++", *_FLAGS.split(), optimize, "-include", str(HEADER), "-o", str(path)]
    command += _COUNTING.split() * counting
    done = subprocess.run(
        [*command, "-x", "c++", "-", "-lm", "-lc", "-lgcc"],
        input=text,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    return path


class Library:
    """The kernels of some CUDA text, to launch on NumPy arrays."""

    def __init__(self, source, optimize="-O0", counting=False):
        with tempfile.TemporaryDirectory(prefix="tunebook-emulator-") as folder:
            self._library = ctypes.CDLL(
                str(build(source, Path(folder, "kernels.so"), optimize, counting))
            )

    def launch(self, symbol, grid, block, shared_bytes, arrays, reverse=False):
        """An integer among the arrays is a size."""
        pointers = [ctypes.c_void_p(x if isinstance(x, int) else x.ctypes.data) for x in arrays]
        params = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        grid, block = ((ctypes.c_uint * 3)(*sizes) for sizes in (grid, block))
        self._library.emulator_set_reversed(reverse)
        if fault := self._library[f"emulate_{symbol}"](grid, block, shared_bytes, params):
            raise EmulatorFault(f"{symbol}: {FAULTS[fault]}")

    def bank_counts(self):
        """If it is `counting`: the warps' accesses of shared memory so far, and their conflicts."""
        return self._library.emulator_shared_accesses(), self._library.emulator_bank_conflicts()

    def close(self):
        """Unload it: the fibers' stacks are large."""
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._library._handle))
        del self._library

"""The instructions that `tensorize` can use: dot products, AMX, and a GPU's tensor cores.

A dot product cuts every 32-bit lane of two vectors into fields, multiplies them pairwise, and sums
the products into that lane. None saturates, so those of integers give exactly the wrapped `int32`
sum. Those of `bfloat16` sum in `float32`, and take denormals for zero.
"""

from __future__ import annotations

from typing import NamedTuple

from registry.target.gpu import WARP, capability
from registry.target.target import Target

_U8, _I8, _I16, _BF16 = "uint8", "int8", "int16", "bfloat16"
SWAPPED = "_swapped"  # Ends the name of an operation whose arguments come the other way round.


class Instruction(NamedTuple):
    """`intrinsic` is LLVM's name for it on whole vectors of `isa`, given the `extension`. For
    a GPU it is PTX's.

    If it `accumulates`, its first argument is the sum so far. If it has a `most` for each field,
    it sums pairs in 16 bits and would saturate on greater magnitudes, so it is never given those.
    """

    name: str
    fields: tuple[str, str]
    isa: str
    extension: str | None
    intrinsic: str
    accumulates: bool = True
    most: tuple[int, int] | None = None

    @property
    def run(self) -> int:
        """How many of its results can be added in 16 bits."""
        return (2**15 - 1) // (2 * self.most[0] * self.most[1]) if self.most else 1

    @property
    def terms(self) -> int:
        """How many products it sums in a lane."""
        return 2 if self.fields[0] in (_I16, _BF16) else 4

    @property
    def result(self) -> str:
        return "float32" if self.fields[0] == _BF16 else "int32"


_BYTE_PAIRS = {"avx512": "x86.avx512.pmaddubs.w.512", "avx2": "x86.avx2.pmadd.ub.sw"}
INSTRUCTIONS = (
    Instruction("vpdpbusd", (_U8, _I8), "avx512", "avx512vnni", "x86.avx512.vpdpbusd.512"),
    Instruction("vpdpbusd", (_U8, _I8), "avx2", "avxvnni", "x86.avx512.vpdpbusd.256"),
    *(
        Instruction(name, (_U8, _I8), isa, None, intrinsic, False, most)
        for name, most in (("pmaddubsw", (255, 64)), ("pmaddubsw4", (15, 128)))
        for isa, intrinsic in _BYTE_PAIRS.items()
    ),
    # Full bytes are widened for these.
    Instruction("vpdpwssd", (_I16, _I16), "avx512", "avx512vnni", "x86.avx512.vpdpwssd.512"),
    Instruction("vpdpwssd", (_I16, _I16), "avx2", "avxvnni", "x86.avx512.vpdpwssd.256"),
    Instruction("pmaddwd", (_I16, _I16), "avx512", None, "x86.avx512.pmaddw.d.512", False),
    Instruction("pmaddwd", (_I16, _I16), "avx2", None, "x86.avx2.pmadd.wd", False),
    Instruction("pmaddwd", (_I16, _I16), "sse2", None, "x86.sse2.pmadd.wd", False),
    Instruction("sdot", (_I8, _I8), "neon", "dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
    Instruction("udot", (_U8, _U8), "neon", "dotprod", "aarch64.neon.udot.v4i32.v16i8"),
    Instruction("usdot", (_U8, _I8), "neon", "i8mm", "aarch64.neon.usdot.v4i32.v16i8"),
    Instruction("vdpbf16ps", (_BF16, _BF16), "avx512", "avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    Instruction("bfdot", (_BF16, _BF16), "neon", "bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
    Instruction("dp4a", (_I8, _I8), "cuda", None, "dp4a.s32.s32"),
    Instruction("dp4a_us", (_U8, _I8), "cuda", None, "dp4a.u32.s32"),
    Instruction("dp4a_uu", (_U8, _U8), "cuda", None, "dp4a.u32.u32"),
)
DOTS = frozenset(each.name + order for each in INSTRUCTIONS for order in ("", SWAPPED))

AMX = "amx"  # Its name for `tensorize`, and the mark of the loop that it sums along.
TILE_REGISTERS = 8
TILE_SIDE = 16  # The most rows in a tile register, and the most words in a row.
# One AMX instruction does a dot product for every row and column of a tile. Each entry has its
# extension, and its name when the rows come from the dot product's first argument, or the second.
_TILE_PRODUCTS = {
    "vpdpbusd": ("amx-int8", "tdpbusd", "tdpbsud"),
    "vdpbf16ps": ("amx-bf16", "tdpbf16ps", "tdpbf16ps"),
}


def tile_product(operation: str, target: Target, rows_from: int = 0) -> str | None:
    """The AMX instruction for an operation of a tensorized stage, if the target has one."""
    extension, *names = _TILE_PRODUCTS.get(operation.removesuffix(SWAPPED), ("",))
    if extension not in target.extensions:
        return None
    return names[rows_from ^ operation.endswith(SWAPPED)]


class TensorCore(NamedTuple):
    """So many `threads` together add to a tile of `rows` rows the product of two matrices that are
    `DEPTH_BYTES` deep. `architectures` are the capabilities that have it."""

    name: str
    threads: int
    rows: int
    architectures: range

    @property
    def reads_shared(self) -> bool:
        """Whether it takes its operands straight from shared memory, and runs in the background."""
        return self.threads > WARP


DEPTH_BYTES = 32
MMA = TensorCore("mma", WARP, 16, range(80, 1000))
WGMMA = TensorCore("wgmma", 4 * WARP, 64, range(90, 91))


def tensor_cores(target: Target) -> list[TensorCore]:
    if not target.is_gpu:
        return []
    return [each for each in (MMA, WGMMA) if capability(target.arch) in each.architectures]


def available(target: Target) -> list[Instruction]:
    return [
        each
        for each in INSTRUCTIONS
        if each.isa == (target.isa or target.kind) and each.extension in (None, *target.extensions)
    ]


def of_operation(operation: str, target: Target) -> Instruction | None:
    """The instruction that an operation of a tensorized stage stands for."""
    if operation not in DOTS:
        return None
    name = operation.removesuffix(SWAPPED)
    return next(each for each in available(target) if each.name == name)

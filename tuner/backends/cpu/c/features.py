"""Where a C program finds out whether its CPU has each feature that our code may use."""

from __future__ import annotations

from typing import NamedTuple

from registry.target import Target
from tuner.runtime import jit

_EAX, _EBX, _ECX, _EDX = range(4)
# The registers that the system must save, as bits of XCR0
_AVX, _AVX512, _TILES = 0x6, 0xE6, 0x60000
_HWCAP, _HWCAP2 = 16, 26


class Bit(NamedTuple):
    """Of the result of CPUID; on Arm, of the auxiliary vector's entry `leaf`."""

    leaf: int
    subleaf: int
    word: int
    bit: int
    saved_registers: int = 0


def _bits(leaf: int, subleaf: int, word: int, saved: int, bits: dict[str, int]) -> dict[str, Bit]:
    return {name: Bit(leaf, subleaf, word, bit, saved) for name, bit in bits.items()}


_BITS = {
    **_bits(1, 0, _EDX, 0, {"cx8": 8, "cmov": 15, "mmx": 23, "fxsr": 24, "sse": 25, "sse2": 26}),
    **_bits(1, 0, _ECX, 0, {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20}),
    **_bits(1, 0, _ECX, 0, {"movbe": 22, "popcnt": 23}),
    **_bits(1, 0, _ECX, _AVX, {"fma": 12, "avx": 28, "f16c": 29}),
    **_bits(7, 0, _EBX, 0, {"bmi": 3, "bmi2": 8}),
    **_bits(7, 0, _EBX, _AVX, {"avx2": 5}),
    **_bits(7, 0, _EBX, _AVX512, {"avx512f": 16, "avx512dq": 17, "avx512cd": 28}),
    **_bits(7, 0, _EBX, _AVX512, {"avx512bw": 30, "avx512vl": 31}),
    **_bits(7, 0, _ECX, _AVX512, {"avx512vnni": 11}),
    **_bits(7, 0, _EDX, _TILES, {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25}),
    **_bits(7, 1, _EAX, _AVX, {"avxvnni": 4}),
    **_bits(7, 1, _EAX, _AVX512, {"avx512bf16": 5}),
    **_bits(0x80000001, 0, _ECX, 0, {"sahf": 0, "lzcnt": 5}),
    **_bits(0x80000001, 0, _EDX, 0, {"64bit": 29}),
    **_bits(_HWCAP, 0, 0, 0, {"neon": 1, "dotprod": 20}),
    **_bits(_HWCAP2, 0, 0, 0, {"i8mm": 13, "bf16": 14}),
}


def needed_bits(target: Target) -> dict[str, Bit]:
    return {name: _BITS[name] for name in jit.portable_features(target)}

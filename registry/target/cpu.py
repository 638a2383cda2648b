"""Facts about CPUs: their instruction sets and caches, and which one this machine has."""

from __future__ import annotations

import functools
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass

from registry.errors import TargetError
from registry.target import host

MAX_THREADS = 1024
CACHE_LINE = 64
VECTOR_PORTS = 2
LATENCY = 4  # In cycles, of one dependent multiply-add.
PARALLEL_COPY_BYTES = 64 << 10  # A smaller copy is not worth waking the threads for.


@dataclass(frozen=True)
class Isa:
    """A vector instruction set. LLVM takes `reserved` of its registers from any tile."""

    machine: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]
    extensions: tuple[str, ...] = ()
    reserved: int = 0


# Widest first: the host gets the first whose features it has.
ISAS = {
    "avx512": Isa(
        "x86_64",
        64,
        32,
        ("avx512f", "avx512vl", "avx512bw", "avx512dq", "fma", "f16c"),
        ("avx512vnni", "avx512bf16", *host.AMX_FEATURES),
    ),
    "avx2": Isa("x86_64", 32, 16, ("avx2", "fma", "f16c"), ("avxvnni",)),
    "sse2": Isa("x86_64", 16, 16, ("sse2",)),
    # For Arm, LLVM loads neighbouring scalars in pairs, ahead of their use.
    "neon": Isa("aarch64", 16, 32, ("neon",), ("dotprod", "i8mm", "bf16"), reserved=2),
}

_ATOMS = r"(alder|raptor|meteor|arrow|lunar|panther|wildcat)lake(-s)?|gracemont|grandridge"
_ATOMS += r"|(sierra|clearwater)forest"
_AMX = r"(sapphire|emerald|granite|diamond)rapids(-d)?"
_RAPIDS = f"{_AMX}|novalake|znver5"
_VNNI = rf"cascadelake|cooperlake|icelake-(client|server)|tigerlake|rocketlake|znver4|{_RAPIDS}"
_I8MM = (
    r"cortex-(a[357]\d\d|x[2-9]\d*)\w*|neoverse-(n[23]|v\d|512tvb)\w*|ampere1\w?|c1-\w+|grace|gb10"
    r"|olympus|cobalt-100|oryon-1|fujitsu-monaka|apple-(m[2-9]|a1[5-9]|s9|s10)"
)
# LLVM's names, in which an underscore may stand for a hyphen.
_CPU_NAMES = {
    "avx512": rf"x86-64-v4|skx|skylake-avx512|cannonlake|{_VNNI}",
    "avx2": r"x86-64-v3|haswell|broadwell|skylake|core-avx2|core-[45]th-gen-avx(-tsx)?|kn[lm]"
    rf"|mic-avx512|bdver4|znver[123]|{_ATOMS}",
    "sse2": r"x86-64(-v2)?|nocona|core2|penryn|nehalem|westmere|(sandy|ivy)bridge|corei7(-avx)?"
    r"|core-(avx-i|2-duo-\S+|(2nd|3rd)-gen-avx|aes-pclmulqdq|i7-sse4-2)|atom(-sse4-2(-movbe)?)?"
    r"|bonnell|slm|(silver|gold|tre)mont|goldmont-plus|(k8|opteron|athlon64)(-sse3)?|athlon-fx"
    r"|amdfam10|barcelona|btver[12]|bdver[123]",
    "neon": r"generic|cortex-([ax]\d+|r82)\w*|neoverse-[nve]\d\w*|apple-[ams]\d+|a64fx|carmel"
    rf"|cyclone|exynos-m[345]|falkor|kryo|saphira|thunderx\w*|tsv110|{_I8MM}",
}
# Optional instructions that kernels use, by LLVM's name, with the CPUs that have them.
_EXTENSIONS = {
    "avx512vnni": _VNNI,
    "avxvnni": f"{_ATOMS}|{_RAPIDS}",
    "dotprod": r"cortex-(a[567]5|a7[678]|x1|r82)\w*|neoverse-\w+|apple-(m1|a1[34]|s[678])"
    rf"|exynos-m[45]|tsv110|{_I8MM}",
    "i8mm": _I8MM,
    "avx512bf16": f"cooperlake|znver4|{_RAPIDS}",
    "bf16": rf"(?!cortex-a3)({_I8MM})",
    **dict.fromkeys(host.AMX_FEATURES, _AMX),
}


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache: `l1` and `l2` for one core, `l3` shared."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 16 << 20


def spare_registers(registers: int) -> int:
    """How many to leave free for the statement at hand, and for loads that LLVM starts early."""
    return registers // 8


def identify(options: Mapping[str, str]) -> tuple[str, str, int]:
    """What the options leave out is as on this machine."""
    name = options.get("mcpu") or local_cpu()[0]
    isa = options.get("isa") or _isa_of(name)
    if isa not in ISAS:
        raise TargetError(f"unknown instruction set {isa!r}: use one of {', '.join(ISAS)}")
    threads = options.get("threads") or str(min(host.threads(), MAX_THREADS))
    if not threads.isdigit() or not 1 <= int(threads) <= MAX_THREADS:
        raise TargetError(f"-threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    return name, isa, int(threads)


def _isa_of(name: str) -> str:
    if name == local_cpu()[0]:
        return local_cpu()[1]
    for isa, pattern in _CPU_NAMES.items():
        if _is_among(pattern, name):
            return isa
    raise TargetError(
        f"unknown CPU {name!r}: use LLVM's name for it (haswell, icelake-server, znver4, "
        f"neoverse-n1, …), or state its vectors with -isa={'|'.join(ISAS)}"
    )


def _is_among(names: str, name: str) -> bool:
    return bool(re.fullmatch(names, name.replace("_", "-")))


@functools.cache
def extensions_of(name: str, isa: str) -> frozenset[str]:
    if name == local_cpu()[0]:
        has = {extension for extension in _EXTENSIONS if host.features().get(extension)}
    else:
        has = {extension for extension, cpus in _EXTENSIONS.items() if _is_among(cpus, name)}
    return frozenset(has & set(ISAS[isa].extensions))


@functools.cache
def local_cpu() -> tuple[str, str]:
    from llvmlite import binding

    machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    features = host.features()
    for name, isa in ISAS.items():
        # Every AArch64 CPU has NEON, but not every system lists it.
        if isa.machine == machine and all(features.get(f, f == "neon") for f in isa.features):
            return str(binding.get_host_cpu_name()), name
    raise TargetError(f"tunebook runs on x86-64 and AArch64, not on {machine}")

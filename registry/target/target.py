"""A machine's identity and facts, and which machines can use each other's schedules."""

from __future__ import annotations

import functools
import platform
import re
from dataclasses import dataclass

from registry.errors import TargetError
from registry.target import host
from registry.target.gpu import DeviceLimits, limits_of, local_gpu

MAX_THREADS = 1024
# Ends the name of a stand-in GPU, so that its times are never taken for a real one's.
_EMULATED = "-emulated"


@dataclass(frozen=True)
class Isa:
    """A vector instruction set."""

    machine: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]
    extensions: tuple[str, ...] = ()


# Widest first: the host gets the first whose features it has.
ISAS = {
    "avx512": Isa(
        "x86_64", 64, 32, ("avx512f", "avx512vl", "avx512bw", "avx512dq", "fma"), ("avx512vnni",)
    ),
    "avx2": Isa("x86_64", 32, 16, ("avx2", "fma"), ("avxvnni",)),
    "sse2": Isa("x86_64", 16, 16, ("sse2",)),
    "neon": Isa("aarch64", 16, 32, ("neon",), ("dotprod", "i8mm")),
}

_ATOMS = r"(alder|raptor|meteor|arrow|lunar|panther|wildcat)lake(-s)?|gracemont|grandridge"
_ATOMS += r"|(sierra|clearwater)forest"
_RAPIDS = r"(sapphire|emerald|granite|diamond)rapids(-d)?|novalake|znver5"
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
}


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache: `l1` and `l2` for one core, `l3` shared."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 16 << 20


@dataclass(frozen=True)
class Target:
    """Where a kernel runs. The fields are its identity; everything else is a fact about it."""

    kind: str
    name: str
    isa: str = ""
    threads: int = 0

    @staticmethod
    def host() -> Target:
        """This machine, with as many threads as the process may use."""
        name, isa = _host_cpu()
        return Target("cpu", name, isa, _host_threads())

    @staticmethod
    def parse(text: Target | str) -> Target:
        """Read `cpu`, `cpu -threads=1`, `cpu -mcpu=haswell`, `cuda` or `cuda -arch=sm_90`."""
        if isinstance(text, Target):
            return text
        if not isinstance(text, str):
            raise TargetError(f"a target is a Target or text such as 'cpu', not {text!r}")
        kind, *words = text.split() or [""]
        if kind == "cpu":
            return _cpu(_options(text, words, ("mcpu", "isa", "threads")))
        if kind == "cuda":
            return _cuda(text, _options(text, words, ("arch",)))
        raise TargetError(f"unknown target {text!r}: it must start with 'cpu' or 'cuda'")

    def __str__(self) -> str:
        if self.kind == "cuda":
            return f"cuda -arch={self.name}"
        return f"cpu -mcpu={self.name} -isa={self.isa} -threads={self.threads}"

    @property
    def machine(self) -> str:
        return ISAS[self.isa].machine if self.isa else self.kind

    @property
    def vector_bytes(self) -> int:
        return ISAS[self.isa].vector_bytes if self.isa else 16

    @property
    def registers(self) -> int:
        """How many vector registers a thread has."""
        return ISAS[self.isa].registers if self.isa else 255

    @property
    def is_host(self) -> bool:
        """Whether this is the host's own CPU, at any thread count."""
        return self.kind == "cpu" and (self.name, self.isa) == _host_cpu()

    @property
    def extensions(self) -> frozenset[str]:
        """Which of the optional instruction sets that kernels can use it has."""
        return _extensions(self.name, self.isa) if self.kind == "cpu" else frozenset()

    @property
    def caches(self) -> Caches:
        return Caches(**host.cache_bytes()) if self.is_host else Caches()

    @property
    def arch(self) -> str:
        """A GPU's architecture, as NVRTC names it."""
        return self.name.removesuffix(_EMULATED)

    @property
    def emulated(self) -> bool:
        return self.kind == "cuda" and self.name.endswith(_EMULATED)

    @property
    def limits(self) -> DeviceLimits:
        if self.kind != "cuda":
            raise TargetError(f"'{self}' is not a GPU, so it has no device limits")
        return limits_of(self.arch)

    def tier(self, other: Target) -> int | None:
        """How far `other` is as a source of schedules, or None if its schedules are no use.

        0 is the same target, 1 another thread count, 2 the same vector width, 3 the same kind.
        """
        if self.kind != other.kind or self.emulated != other.emulated:
            return None
        if (self.name, self.isa) == (other.name, other.isa):
            return 0 if self.threads == other.threads else 1
        return 2 if self.vector_bytes == other.vector_bytes else 3


def _options(text: str, words: list[str], known: tuple[str, ...]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in words:
        match = re.fullmatch(r"--?([a-z]+)=([\w.-]{1,64})", word, re.ASCII)
        if not match or match[1] not in known or match[1] in options:
            offered = ", ".join(f"-{name}=…" for name in known)
            raise TargetError(f"cannot read {word!r} in target {text!r}: give {offered}, once each")
        options[match[1]] = match[2]
    return options


def _cpu(options: dict[str, str]) -> Target:
    name = options.get("mcpu") or _host_cpu()[0]
    isa = options.get("isa") or _isa_of(name)
    if isa not in ISAS:
        raise TargetError(f"unknown instruction set {isa!r}: use one of {', '.join(ISAS)}")
    threads = options.get("threads") or str(_host_threads())
    if not threads.isdigit() or not 1 <= int(threads) <= MAX_THREADS:
        raise TargetError(f"-threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    return Target("cpu", name, isa, int(threads))


def _cuda(text: str, options: dict[str, str]) -> Target:
    if "arch" not in options:
        try:
            gpu = local_gpu()
        except TargetError as error:
            raise TargetError(
                f"target {text!r} is read from the GPU, but {error}. To compile without one, "
                "name an architecture: 'cuda -arch=sm_90'"
            ) from None
        return Target("cuda", gpu.arch + _EMULATED * gpu.emulated)
    if not re.fullmatch(rf"sm_\d{{2,3}}[a-z]?({_EMULATED})?", options["arch"]):
        raise TargetError(f"target {text!r} needs an architecture: 'cuda -arch=sm_90'")
    return Target("cuda", options["arch"])


def _isa_of(name: str) -> str:
    if name == _host_cpu()[0]:
        return _host_cpu()[1]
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
def _extensions(name: str, isa: str) -> frozenset[str]:
    if name == _host_cpu()[0]:
        has = {extension for extension in _EXTENSIONS if host.features().get(extension)}
    else:
        has = {extension for extension, cpus in _EXTENSIONS.items() if _is_among(cpus, name)}
    return frozenset(has & set(ISAS[isa].extensions))


@functools.cache
def _host_cpu() -> tuple[str, str]:
    from llvmlite import binding

    machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    features = host.features()
    for name, isa in ISAS.items():
        # Every AArch64 CPU has NEON, but not every system lists it.
        if isa.machine == machine and all(features.get(f, f == "neon") for f in isa.features):
            return str(binding.get_host_cpu_name()), name
    raise TargetError(f"tunebook runs on x86-64 and AArch64, not on {machine}")


def _host_threads() -> int:
    return min(host.threads(), MAX_THREADS)

"""A machine's identity and facts, and which machines can use each other's schedules."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from registry.errors import TargetError
from registry.target import cpu, gpu, host
from registry.target.cpu import ISAS, Caches


@dataclass(frozen=True)
class Kind:
    """One kind of machine. With the defaults it has no options and runs loops on one thread.

    `options` has the field of a target that each one spells, and `identify` finds the fields after
    the kind from the options that were given. A kind with `limits`, which maps an architecture and
    a model to their own, runs each kernel as launches of blocks of threads.
    """

    options: Mapping[str, str] = field(default_factory=dict)
    identify: Callable[[Mapping[str, str]], tuple[Any, ...]] = lambda _: ("generic", "", 1)
    limits: Callable[[str, str], gpu.DeviceLimits] | None = None


KINDS = {
    "cpu": Kind({"mcpu": "name", "isa": "isa", "threads": "threads"}, cpu.identify),
    "cuda": Kind({"arch": "name", "model": "model"}, gpu.identify, gpu.limits_of),
}


@dataclass(frozen=True)
class Target:
    """Where a kernel runs. The fields are its identity; everything else is a fact about it."""

    kind: str
    name: str
    isa: str = ""
    threads: int = 0
    model: str = ""  # Of a GPU. Without one, the target is a bare architecture.

    @staticmethod
    def host() -> Target:
        """This machine, with as many threads as the process may use."""
        return Target("cpu", *cpu.identify({}))

    @staticmethod
    def parse(text: Target | str) -> Target:
        """Read `cpu`, `cpu -threads=1`, `cpu -mcpu=haswell`, `cuda` or `cuda -arch=sm_90`."""
        if isinstance(text, Target):
            return text
        if not isinstance(text, str):
            raise TargetError(f"a target is a Target or text such as 'cpu', not {text!r}")
        kind, *words = text.split() or [""]
        if kind not in KINDS:
            kinds = " or ".join(map(repr, KINDS))
            raise TargetError(f"unknown target {text!r}: it must start with {kinds}")
        return Target(kind, *KINDS[kind].identify(_options(text, words, KINDS[kind].options)))

    def __str__(self) -> str:
        values = ((name, getattr(self, own)) for name, own in KINDS[self.kind].options.items())
        return self.kind + "".join(f" -{name}={value}" for name, value in values if value != "")

    @property
    def serving(self) -> tuple[Target, ...]:
        """The targets whose records are exact for it: itself, then a GPU's bare architecture."""
        return (self, replace(self, model="")) if self.model else (self,)

    @property
    def is_gpu(self) -> bool:
        """Whether its kernels are launches of blocks of threads, which must fit its `limits`."""
        return KINDS[self.kind].limits is not None

    @property
    def machine(self) -> str:
        return ISAS[self.isa].machine if self.isa else self.kind

    @property
    def vector_bytes(self) -> int:
        return ISAS[self.isa].vector_bytes if self.isa else 16

    @property
    def registers(self) -> int:
        """How many vector registers a thread has."""
        return ISAS[self.isa].registers if self.isa else gpu.THREAD_REGISTERS

    @property
    def tile_registers(self) -> int:
        """How many of them a register tile and its operands may take."""
        return self.registers - (ISAS[self.isa].reserved if self.isa else 0)

    @property
    def is_host(self) -> bool:
        """Whether this is the host's own CPU, at any thread count."""
        return self.kind == "cpu" and (self.name, self.isa) == cpu.local_cpu()

    @property
    def is_local(self) -> bool:
        """Whether this machine has this very processor. Raises if it has none of the kind."""
        here = Target(self.kind, *KINDS[self.kind].identify({}))
        return replace(self, threads=here.threads) in here.serving

    @property
    def extensions(self) -> frozenset[str]:
        """Which of the optional instruction sets that kernels can use it has."""
        return cpu.extensions_of(self.name, self.isa) if self.isa else frozenset()

    @property
    def caches(self) -> Caches:
        return Caches(**host.cache_bytes()) if self.is_host else Caches()

    @property
    def arch(self) -> str:
        """A GPU's architecture, as NVRTC names it."""
        return self.name.removesuffix(gpu.EMULATED)

    @property
    def emulated(self) -> bool:
        return self.is_gpu and self.name.endswith(gpu.EMULATED)

    @property
    def limits(self) -> gpu.DeviceLimits:
        if (limits_of := KINDS[self.kind].limits) is None:
            raise TargetError(f"'{self}' is not a GPU, so it has no device limits")
        return limits_of(self.arch, self.model)

    def tier(self, other: Target) -> int | None:
        """How far `other` is as a source of schedules, or None if its schedules are no use.

        0 is the same target, 1 another thread count, 2 the same vector width, 3 the same kind.
        For a GPU, 1 is its bare architecture and 2 another model of that.
        """
        if self.kind != other.kind or self.emulated != other.emulated:
            return None
        if self.is_gpu:
            if other in self.serving:
                return self.serving.index(other)
            return 2 if gpu.capability(self.arch) == gpu.capability(other.arch) else 3
        if (self.name, self.isa) == (other.name, other.isa):
            return 0 if self.threads == other.threads else 1
        return 2 if self.vector_bytes == other.vector_bytes else 3

    def remoteness(self, other: Target) -> tuple[bool, int, int]:
        """A sort key that puts the nearest targets first, and those that are no use last."""
        tier = self.tier(other)
        return tier is None, tier or 0, abs(self.threads - other.threads)


def _options(text: str, words: list[str], known: Collection[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in words:
        match = re.fullmatch(r"--?([a-z]+)=([\w.-]{1,64})", word, re.ASCII)
        if not match or match[1] not in known or match[1] in options:
            offered = ", ".join(f"-{name}=…" for name in known)
            advice = f"give {offered}, once each" if known else "it takes no options"
            raise TargetError(f"cannot read {word!r} in target {text!r}: {advice}")
        options[match[1]] = match[2]
    return options

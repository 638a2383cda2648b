"""The machine code of a library: its kernels, and the run time that Python's models use too."""

from __future__ import annotations

import re
from collections.abc import Iterator

from registry.target import Target
from tuner.backends.cpu import pipeline
from tuner.backends.cpu.parts import functions_of, module_of
from tuner.runtime import jit, pool, tape
from tuner.runtime.program import Program

_RUNTIME = {pipeline.PARALLEL_FOR: "parallel_for", pipeline.RUN_TAPE: "run"}


class Objects:
    """`symbols` has each function that a table names, at the position that stands for it."""

    def __init__(self, machine: str) -> None:
        self._machine, self.symbols = machine, list(_RUNTIME.values())
        self._kernels: dict[tuple[str, Target], int] = {}
        self._targets: dict[Target, set[str]] = {}  # With the nests that each has so far
        self._modules: list[tuple[str, Target]] = []

    def of_runtime(self, name: str) -> int:
        return self.symbols.index(_RUNTIME[name])

    def of_kernel(self, program: Program, target: Target) -> int:
        """Kernels share their equal nests, and what only packs constants is left out."""
        if (key := (program.source, target)) not in self._kernels:
            self._kernels[key] = len(self.symbols)
            self.symbols.append(symbol := f"kernel_{len(self.symbols)}")
            known = self._targets.setdefault(target, set())
            own = f"@nest_{list(self._targets).index(target)}_"
            source = program.source.replace("@nest_", own)
            functions = functions_of(source.replace(f"@{program.run.symbol}(", f"@{symbol}("))
            new = [name for name in functions.reached_from(symbol) if name not in known]
            known.update(new)
            self._modules.append((module_of(functions, new), target))
        return self._kernels[key]

    def __iter__(self) -> Iterator[bytes]:
        """The run time is for any CPU, since it runs before anything is known of this one."""
        runtime = pool.source(self._machine), tape.source(), pipeline.source()
        plainest = jit.PLAINEST[self._machine]
        shared = [(re.sub(r"@pool\.", "@", source), plainest) for source in runtime]
        for source, target in (*shared, *self._modules):
            yield jit.cached_object(source, target, to_link=True)

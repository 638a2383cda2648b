"""Renders a GPU schedule as CUDA C: one kernel for each launch, needing no header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from registry.schedule import Schedule
from registry.schedule.launch import size_of
from registry.workload.scalar.expr import Op, loads, walk
from registry.workload.scalar.index import Var, as_index
from tuner.backends.arguments import ArgumentNames
from tuner.backends.cuda import instructions
from tuner.backends.cuda.arithmetic import HELPERS, TYPES
from tuner.backends.cuda.statements import Statements, indented
from tuner.backends.cuda.values import Names
from tuner.lower.gpu import driver
from tuner.lower.gpu.fetch import PREFETCHED
from tuner.lower.gpu.places import alignment_of
from tuner.lower.ir import Buffer, Within, expressions, leaves
from tuner.runtime.program import Function, Launch, Program

STATIC_SHARED_BYTES = 48 << 10  # A kernel that needs more asks for it at its launch.


def generate(
    schedule: Schedule, constants: Iterable[str] = (), within: Within | None = None
) -> Program:
    """The program for a schedule, given the names of the inputs that are bound ahead of time."""
    run, prepare = driver.lower_for_gpu(schedule, constants, within)
    module = _Module(ArgumentNames(schedule.workload))
    routines = module.define("run", run), prepare and module.define("prepare", prepare)
    kernels = "\n\n".join(module.kernels)
    named = dict.fromkeys(re.findall(r"\btb_(\w+)[<(]", kernels))
    helpers = [instructions.DESCRIPTOR] * any(name.startswith("wgmma") for name in named)
    helpers += [instructions.definition(name) or HELPERS[f"tb_{name}"] for name in named]
    return Program("\n\n".join([*helpers, kernels]) + "\n", *routines)


class _Module:
    def __init__(self, arguments: ArgumentNames) -> None:
        self.kernels: list[str] = []
        self._arguments = arguments
        self._symbols = Names()

    def define(self, role: str, routine: driver.Routine) -> Function:
        function = routine.function
        given = [*function.inputs, *function.outputs, *function.bound]
        used = (b for launch in routine.launches for b in _in_global_memory(launch))
        scratch = [buffer for buffer in dict.fromkeys(used) if (buffer.of or buffer) not in given]
        slots = {buffer: slot for slot, buffer in enumerate((*given, *scratch))}
        launches = []
        for launch in routine.launches:
            symbol = self._symbols.fresh(f"{role}_{launch.name}")
            self.kernels.append("\n".join(_kernel(symbol, launch, function.dims)))
            own = [slots[buffer.of or buffer] for buffer in _in_global_memory(launch)]
            own += range(len(slots), len(slots) + len(function.dims) + _checks_indices(launch))
            shared = launch.shared_offsets[1]
            asked = shared if shared > STATIC_SHARED_BYTES else 0
            launches.append(Launch(symbol, launch.grid, launch.threads.block, asked, tuple(own)))
        checks = any(map(_checks_indices, routine.launches))
        sides = (function.inputs, function.outputs, function.bound, scratch)
        inputs, outputs, bound, own_arrays = map(self._arguments.describe, sides)
        dims = tuple(var.name for var in function.dims)
        return Function(role, inputs, outputs, bound, 0, dims, own_arrays, tuple(launches), checks)


def _kernel(symbol: str, launch: driver.Launch, dims: Sequence[Var]) -> Iterator[str]:
    names = Names()
    written = {leaf.target.source for leaf in leaves(launch.body)}
    # What is prefetched gets no `__restrict__`: with it, NVRTC would delay the load to its use.
    early = (leaf for leaf in leaves(launch.body) if leaf.target.source.name == PREFETCHED)
    prefetched = {read.source for leaf in early for read in loads(*expressions(leaf))}
    parameters = [
        f"{'const ' * (b not in written)}{TYPES[b.dtype]}* "
        f"{'__restrict__ ' * (b not in prefetched)}{names.of(b, b.name)}"
        for b in _in_global_memory(launch)
    ]
    parameters += [f"const long long {names.of(var, var.name)}" for var in dims]
    parameters += ["int* status"] * _checks_indices(launch)
    grid = ", ".join(names.index(as_index(size)) for size in launch.grid)
    yield f"// grid ({grid}), block {launch.threads.block}"
    yield f'extern "C" __global__ void __launch_bounds__({launch.threads.size}) {symbol}('
    yield f"    {', '.join(parameters)}) {{"
    body = list(Statements(names).block(launch.body))
    yield from indented(_buffers(launch, names))
    yield from indented(_indices(launch, names, "\n".join(body)))
    yield from indented(body)
    yield "}"


def _buffers(launch: driver.Launch, names: Names) -> Iterator[str]:
    offsets, total = launch.shared_offsets
    if total > STATIC_SHARED_BYTES:
        yield "extern __shared__ __align__(1024) float4 pool[];"
    for buffer in launch.buffers:
        kind, name = TYPES[buffer.dtype], names.of(buffer, buffer.name)
        if buffer.scope != "register" and buffer not in offsets:
            continue
        size = max(size_of(buffer.size), 1)
        if buffer.scope == "register":
            yield f"{kind} {name}[{size}] = {{}};"
        elif total > STATIC_SHARED_BYTES:
            yield f"{kind}* const {name} = ({kind}*)(pool + {offsets[buffer] // 16});"
        else:
            yield f"__shared__ {kind} {name}[{size}] __align__({alignment_of(buffer)});"


def _indices(launch: driver.Launch, names: Names, body: str) -> Iterator[str]:
    threads = launch.threads
    x, y, z = threads.block
    strides = zip(threads.axes, (x, y, z), (1, x, x * y), strict=True)
    rank = [axis + f" * {stride}" * (stride > 1) for axis, size, stride in strides if size > 1]
    sources = {**launch.blocks, **{var: axis for axis, var in threads.axes.items()}}
    for var, source in (sources | {threads.rank: " + ".join(rank)}).items():
        name = names.of(var, var.name)
        if re.search(rf"\b{name}\b", body):
            yield f"const int {name} = {source};"
            # With the range known, the compiler splits addresses into a base and constants.
            # NVRTC 13.0 can crash when it is told the same of a block's index.
            if isinstance(var.extent, int) and var not in launch.blocks:
                yield f"__builtin_assume((unsigned){name} < {var.extent}u);"


def _in_global_memory(launch: driver.Launch) -> list[Buffer]:
    return [buffer for buffer in launch.buffers if buffer.scope in ("argument", "shared")]


def _checks_indices(launch: driver.Launch) -> bool:
    nodes = walk(*(expr for leaf in leaves(launch.body) for expr in expressions(leaf)))
    return any(isinstance(node, Op) and node.op == "checked" for node in nodes)

"""LLVM IR text to object code for any CPU target, and object code into this process.

LLVM ends the process on several mistakes (an intrinsic that the target lacks, a cut object, an
unresolved symbol), so each is looked for here first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llvmlite import binding as llvm

from registry.errors import TargetError
from registry.target import ISAS, Target, host
from registry.target.instructions import INSTRUCTIONS, available
from tuner.runtime import cache

# Each instruction set switches off the next wider one, which the CPU's name may imply.
_WIDER = {"avx2": "avx512f", "sse2": "avx", "neon": "sve"}
_BEYOND = {"avx2": "avx512|avx10|evex", "sse2": "avx|evex|fma|f16c|xop", "neon": "sve|sme"}
# Instructions that LLVM emits only for intrinsics that no kernel has, unless as an extension.
_NEVER_EMITTED = (
    "amx|v?aes|v?pclmul|sha|sm[34]|(wide)?kl|crc|xsave|sgx|rd|pku|pconfig|ptwrite|invpcid|fsgsbase"
    "|wbnoinvd|cl(zero|flush|wb|demote)|mwaitx|waitpkg|enqcmd|serialize|tsx|rtm|uintr|shstk|movdir"
    "|hreset|lwp|prefetchi|avx512vp2intersect"
)
# What every CPU with an instruction set has. Code for another CPU than this one uses no more.
_BASE = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")
_V2 = (*_BASE, "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_LEVELS = {"sse2": _V2, "avx2": _V3, "avx512": _V4, "neon": ()}
# What every machine of an architecture can run
PLAINEST = {
    "x86_64": Target("cpu", "x86-64", "sse2", 1),
    "aarch64": Target("cpu", "generic", "neon", 1),
}
_INTRINSICS = {
    "x86.avx512": {"avx512"},
    "x86.avx": {"avx512", "avx2"},
    "x86.": {"avx512", "avx2", "sse2"},
    "aarch64.": {"neon"},
}

# On x86 the loader reserves room for calls through the offset table, but aborts on others.
# This flag covers the calls that LLVM adds; `nonlazybind` covers the declared ones.
_NO_STUBS = '\n!llvm.module.flags = !{!999999}\n!999999 = !{i32 7, !"RtLibUseGOT", i32 1}\n'

# On x86 the large model would spend a register on the address of each constant.
_POSITION_INDEPENDENT = {"opt": 2, "reloc": "pic", "codemodel": "small"}
_OPTIONS = {
    "x86_64": _POSITION_INDEPENDENT,
    "aarch64": {"opt": 2, "reloc": "static", "codemodel": "large"},
}

# A child forked while another thread is inside LLVM would inherit its locks, held for ever.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class CompileError(RuntimeError):
    """LLVM cannot take this code. That is a fault of whatever generated it."""


class Library:
    """Loaded code. Its addresses are valid while this object lives."""

    def __init__(self, engine: Any, symbols: frozenset[str]) -> None:
        self._engine = engine
        self._symbols = symbols

    def address(self, symbol: str) -> int:
        if symbol not in self._symbols:
            raise CompileError(f"the compiled code does not define {symbol!r}")
        with _lock:
            return int(self._engine.get_global_value_address(symbol))


def compile_object(source: str, target: Target, *, to_link: bool = False) -> bytes:
    """An ELF object for `target`, which need not be this machine. No IR pass is run.

    One `to_link` into a shared library uses only the `portable_features`, even for this machine.
    """
    with _module(source, target, to_link) as (machine, module):
        return bytes(machine.emit_object(module))


def cached_object(source: str, target: Target, *, to_link: bool = False) -> bytes:
    """As `compile_object`, through the disk cache."""
    key = cache.plain_key("object", source, machine_key(target), to_link, _OPTIONS, _NO_STUBS)
    return cache.fetch(key, lambda: compile_object(source, target, to_link=to_link))


def assembly(source: str, target: Target) -> str:
    """What `compile_object` would encode, as text."""
    with _module(source, target) as (machine, module):
        return str(machine.emit_assembly(module))


def machine_key(target: Target) -> tuple[str, str, str]:
    """All that `compile_object` takes from a target, with the features that it has here."""
    return target.machine, target.name, _features(target, target.is_host)


def load(
    code: bytes | Sequence[bytes], target: Target, addresses: Mapping[str, int] | None = None
) -> Library:
    """Make results of `compile_object` callable. They may need C's symbols and `addresses`."""
    require_runnable(target)
    objects = [code] if isinstance(code, bytes) else code
    tables = [_symbols(each) for each in objects]
    defined = frozenset[str]().union(*(own for own, _ in tables))
    with _lock:
        for symbol in {name for _, needed in tables for name in needed} - defined:
            if addresses and symbol in addresses:
                llvm.add_symbol(symbol, addresses[symbol])
            else:
                _resolve(symbol)
        # The engine takes the machine over, so each needs its own. Its memory manager keeps code
        # and data together, as the small code model requires.
        empty = llvm.parse_assembly("")
        engine = llvm.create_mcjit_compiler(empty, _machine(target, False), use_lmm=True)
        engine.remove_module(empty)
        empty.close()
        for each in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(each))
        engine.finalize_object()
    return Library(engine, defined)


def load_forever(source: str, addresses: Mapping[str, int] | None = None) -> Library:
    """Compile for this machine and never unload: for code that threads may be in at exit."""
    here = Target.host()
    library = load(cached_object(source, here), here, addresses)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def can_run(target: Target) -> bool:
    """Whether this machine has the instruction set of `target`."""
    return not _missing(target)


def require_runnable(target: Target) -> None:
    host.require_linux()
    if missing := _missing(target):
        raise TargetError(
            f"kernels for '{target}' cannot run here: this machine lacks {', '.join(missing)}. "
            f"Use the target 'cpu', or run on such a machine."
        )
    _require_executable_memory()


def _require_executable_memory() -> None:
    """LLVM does not notice when this is refused, and the first call is a segmentation fault."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        refused = _libc().mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
    if refused:
        raise TargetError(
            "kernels cannot run here: this process may not make memory executable. Allow that, "
            "with MemoryDenyWriteExecute=no under systemd, or execmem under SELinux."
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def features_used(target: Target) -> list[str]:
    """The features that `compile_object` may draw on. For this very CPU, those are all it has."""
    if not target.is_host:
        return portable_features(target)
    own, beyond = {*ISAS[target.isa].features, *target.extensions}, _BEYOND.get(target.isa, "$")
    has = (name for name, has in host.features().items() if has)
    return sorted(own.union(x for x in has if not re.match(f"{_NEVER_EMITTED}|{beyond}", x)))


def portable_features(target: Target) -> list[str]:
    """The level of its instruction set, and its dot products."""
    level = _BASE if (target.name, target.isa) == ("x86-64", "sse2") else _LEVELS[target.isa]
    if can_run(target):  # A hypervisor may withhold some.
        level = tuple(name for name in level if host.features().get(name))
    return sorted({*level, *ISAS[target.isa].features, *target.extensions})


@functools.cache
def _missing(target: Target) -> tuple[str, ...]:
    here, isa = Target.host(), target.isa
    if ISAS[isa].machine != here.machine:
        return (f"the {ISAS[isa].machine} architecture",)
    needed = (*(() if isa == here.isa else ISAS[isa].features), *sorted(target.extensions))
    return tuple(feature for feature in needed if not host.features().get(feature))


@functools.cache
def _features(target: Target, is_native: bool) -> str:
    """In LLVM's syntax, where a later entry overrides an earlier one."""
    # A CPU's name implies extensions that this machine's hypervisor may not offer.
    own = sorted(host.features().items(), key=lambda pair: not pair[1]) if is_native else ()
    features = [f"{'+' if has else '-'}{name}" for name, has in own]
    features += [f"+{name}" for name in portable_features(target)]
    if target.isa in _WIDER:
        features.append(f"-{_WIDER[target.isa]}")
    if target.machine == "x86_64":
        # Without the first, a name that LLVM does not know is fatal. Without the second, the
        # tuning for Intel's CPUs copies and clears memory in half vectors. Without the third, it
        # splits `vpdpwssd` in two for a shorter chain, which halves a register tile's speed.
        features += ["+64bit", "-prefer-256-bit", "+fast-dpwssd"]
    return ",".join(features)


@functools.cache
def _backend(machine: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(f"{machine}-unknown-linux-gnu")


def _machine(target: Target, to_link: bool) -> Any:
    """A CPU's name implies more than its level, and LLVM does not say what. So for another CPU,
    the name only tunes the code."""
    is_native = target.is_host and not to_link
    return _backend(target.machine).create_target_machine(
        cpu=target.name if is_native else PLAINEST[target.machine].name,
        features=_features(target, is_native),
        **(_POSITION_INDEPENDENT if to_link else _OPTIONS[target.machine]),
    )


_compiling_machine = functools.lru_cache(maxsize=8)(_machine)


@contextlib.contextmanager
def _module(source: str, target: Target, to_link: bool = False) -> Iterator[tuple[Any, Any]]:
    for name in set(re.findall(r"@llvm\.((?:x86|aarch64)\.[\w.]*)", source)):
        if not _has_intrinsic(target, name):
            raise CompileError(f"'{target}' does not have @llvm.{name}")
    if to_link or not target.is_host:
        source = re.sub(r"(?m)^(define .*) {$", rf'\1 "tune-cpu"="{target.name}" {{', source)
    # A context keeps every constant and type that it has seen, so each module gets its own.
    with _lock, llvm.create_context() as context:
        machine, x86 = _compiling_machine(target, to_link), target.machine == "x86_64"
        try:
            module = llvm.parse_assembly(source + _NO_STUBS if x86 else source, context)
        except RuntimeError as error:
            raise CompileError(str(error)) from None
        with module:
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
            for function in module.functions:
                if x86 and function.is_declaration and not function.name.startswith("llvm."):
                    function.add_function_attribute("nonlazybind")
            try:
                module.verify()
            except RuntimeError as error:
                raise CompileError(str(error)) from None
            yield machine, module


def _has_intrinsic(target: Target, name: str) -> bool:
    if any(instruction.intrinsic == name for instruction in INSTRUCTIONS):
        return any(instruction.intrinsic == name for instruction in available(target))
    return all(target.isa in isas for start, isas in _INTRINSICS.items() if name.startswith(start))


def _symbols(code: bytes) -> tuple[frozenset[str], list[str]]:
    """The global names that a 64-bit ELF object defines, and those that it needs."""
    if len(code) < 64 or not code.startswith(b"\x7fELF\x02\x01"):
        raise CompileError("this is not an object file")
    (start,) = struct.unpack_from("<Q", code, 40)
    (count,) = struct.unpack_from("<H", code, 60)
    if len(code) != start + 64 * count:  # LLVM writes the table of sections last.
        raise CompileError("the object file is cut short")
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[start:]))
    defined, needed = set(), []
    for kind, offset, size, link in sections:
        if kind != 2:  # SHT_SYMTAB
            continue
        names = sections[link][1]
        for at, info, section in struct.iter_unpack("<IBxH16x", code[offset : offset + size]):
            if info >> 4:  # Not STB_LOCAL
                name = code[names + at : code.index(0, names + at)].decode()
                if section:
                    defined.add(name)
                else:
                    needed.append(name)
    return frozenset(defined), needed


@functools.cache
def _resolve(symbol: str) -> None:
    for library in (None, "libm.so.6"):
        with contextlib.suppress(AttributeError, OSError):
            function = ctypes.CDLL(library)[symbol]
            llvm.add_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
            return
    raise CompileError(f"the compiled code calls {symbol!r}, which this process does not have")

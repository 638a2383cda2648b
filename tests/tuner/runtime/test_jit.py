"""Compiling for any target, loading for this one, and surviving bad code."""

import ctypes
import gc
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from registry.errors import TargetError
from registry.target import Target
from tuner.runtime import entry, jit, pool

HOST = Target.host()
ARM, X86 = Target.parse("cpu -mcpu=neoverse-n1"), Target.parse("cpu -mcpu=haswell")
FOREIGN = ARM if HOST.machine == "x86_64" else X86
SQUARE = """define void @square(ptr %p) {
  %x = load <16 x float>, ptr %p, align 4
  %y = fmul <16 x float> %x, %x
  store <16 x float> %y, ptr %p, align 4
  ret void
}"""


def answer(n):
    source = f"define i32 @answer() {{ ret i32 {n} }}"
    library = jit.load(jit.compile_object(source, HOST), HOST)
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("answer"))()


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ("-mcpu=icelake-server", "zmm", "ymm"),
        ("-mcpu=icelake-server -isa=avx2", "ymm", "zmm"),
        ("-mcpu=haswell", "ymm", "zmm"),
        ("-mcpu=sandybridge", "xmm", "ymm"),
        ("-mcpu=unheard-of -isa=avx2", "ymm", "zmm"),
        ("-mcpu=neoverse-v1", ".4s", "z0."),
    ],
)
def test_vectors_have_the_targets_width(options, present, absent):
    text = jit.assembly(SQUARE, Target.parse(f"cpu {options}"))
    assert present in text
    assert absent not in text


@pytest.mark.parametrize(("target", "elf_machine"), [(ARM, 183), (X86, 62)])
def test_the_runtime_compiles_for_both_architectures(target, elf_machine):
    for source in (pool.source(target.machine), entry.source()):
        assert struct.unpack_from("<H", jit.compile_object(source, target), 18) == (elf_machine,)


def test_foreign_code_is_refused():
    with pytest.raises(TargetError, match=f"lacks the {FOREIGN.machine} architecture"):
        jit.load(jit.compile_object(SQUARE, FOREIGN), FOREIGN)


def test_library_calls_that_llvm_adds_are_resolved():
    source = """define double @f(ptr %to, ptr %from, i64 %n, double %x) {
      call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %n, i1 false)
      call void @llvm.memset.p0.i64(ptr %from, i8 0, i64 %n, i1 false)
      %y = call double @llvm.exp.f64(double %x)
      %z = frem double %y, 2.0
      ret double %z
    }"""
    library = jit.load(jit.compile_object(source, HOST), HOST)
    pointer, double = ctypes.c_void_p, ctypes.c_double
    f = ctypes.CFUNCTYPE(double, pointer, pointer, ctypes.c_int64, double)(library.address("f"))
    a, b = np.zeros(99), np.ones(99)
    assert f(a.ctypes.data, b.ctypes.data, a.nbytes, 1.0) == pytest.approx(np.e - 2)
    assert a.all() and not b.any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nonsense", "expected instruction"),
        ("%a = add i32 %b, 1\n%b = add i32 %a, 1", "does not dominate"),
        ("call void @nowhere_to_be_found()", "nowhere_to_be_found"),
        ("call void @llvm.x86.sse2.pause()\ncall void @llvm.aarch64.isb(i32 15)", "does not have"),
    ],
)
def test_bad_code_is_an_exception(body, message):
    source = f"declare void @nowhere_to_be_found()\ndefine void @f() {{\n{body}\nret void\n}}"
    with pytest.raises(jit.CompileError, match=message):
        jit.load(jit.compile_object(source, HOST), HOST)


def test_cut_objects_and_unknown_symbols_are_exceptions():
    code = jit.compile_object(SQUARE, HOST)
    for length in (0, 63, len(code) // 2, len(code) - 1):
        with pytest.raises(jit.CompileError):
            jit.load(code[:length], HOST)
    with pytest.raises(jit.CompileError, match="cube"):
        jit.load(code, HOST).address("cube")


def test_threads_compile_at_once():
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, range(32))) == list(range(32))


def test_code_is_unmapped_with_its_library():
    def executable_mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("r-xp 00000000 00:00")

    before, code = executable_mappings(), jit.compile_object(SQUARE, HOST)
    libraries = [jit.load(code, HOST) for _ in range(20)]
    assert executable_mappings() > before
    del libraries
    assert executable_mappings() <= before

"""Runs kernels made for other CPUs: AArch64 under qemu, and AVX-512, VNNI or AMX emulated."""

import itertools
import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.tuner.amx_emulator import emulated
from tuner.backends.cpu.codegen import generate
from tuner.runtime import jit, pool

_ARM_ROOT = Path("/usr/aarch64-linux-gnu")
_ARM_PROGRAMS = ("qemu-aarch64", "aarch64-linux-gnu-ld")
_START = """
@memory = global [{size} x i8] zeroinitializer, align 64
@limit = external global i64
declare void @parallel_for(ptr, ptr, i64, i64)
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare void @_exit(i32)
{tables}
define void @_start() {{
  store i64 4, ptr @limit
  call i64 @read(i32 0, ptr @memory, i64 {size})
{calls}
  call i64 @write(i32 1, ptr @memory, i64 {size})
  call void @_exit(i32 %run)
  unreachable
}}
"""


def require_qemu():
    if not (all(map(shutil.which, _ARM_PROGRAMS)) and (_ARM_ROOT / "lib/libc.so.6").exists()):
        pytest.skip("needs Debian's qemu-user, binutils-aarch64-linux-gnu and libc6-arm64-cross")


def run_on_arm(schedule, inputs, folder):
    """The outputs of a program that reads all its memory from a file, and writes it back."""
    target, tensors = schedule.target, schedule.workload.inputs
    program = generate(schedule, [tensor.name for tensor in tensors if tensor.constant])
    functions = [f for f in (program.prepare, program.run) if f]
    arguments = {a.name: a for f in functions for a in (*f.inputs, *f.outputs, *f.bound)}
    sizes = [math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in arguments.values()]
    *starts, workspace = itertools.accumulate((-(-n // 64) * 64 for n in sizes), initial=0)
    memory = np.zeros(workspace + max(f.workspace_bytes for f in functions), np.uint8)
    offsets = dict(zip(arguments, starts, strict=True))

    def array(name):
        return np.ndarray(arguments[name].shape, arguments[name].dtype, memory, offsets[name])

    def pointer(offset):
        return f"ptr getelementptr (i8, ptr @memory, i64 {offset})"

    for tensor, values in zip(tensors, inputs, strict=True):
        if tensor.name in arguments:
            array(tensor.name)[...] = values
    tables, calls = [], []
    for f in functions:
        slots = [pointer(offsets[a.name]) for a in (*f.inputs, *f.outputs, *f.bound)]
        tables.append(f"@{f.symbol}.args = global [{len(slots)} x ptr] [{', '.join(slots)}]")
        given = f"ptr @{f.symbol}.args, {pointer(workspace)}, ptr @parallel_for"
        calls.append(f"  %{f.symbol} = call i32 @{f.symbol}({given})")
    start = _START.format(size=memory.size, tables="\n".join(tables), calls="\n".join(calls))

    for name, source in (("kernel", program.source + start), ("pool", pool.source("aarch64"))):
        (folder / f"{name}.o").write_bytes(jit.compile_object(source, target))
    libraries = [_ARM_ROOT / "lib" / name for name in ("libc.so.6", "libm.so.6")]
    link = ["aarch64-linux-gnu-ld", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "-o", "kernel"]
    subprocess.run([*link, "kernel.o", "pool.o", *libraries], cwd=folder, check=True)
    memory.tofile(folder / "before")
    with open(folder / "before", "rb") as before, open(folder / "after", "wb") as after:
        command = ["qemu-aarch64", "-cpu", "max", "-L", _ARM_ROOT, folder / "kernel"]
        subprocess.run(command, stdin=before, stdout=after, check=True, timeout=120)
    memory[:] = np.fromfile(folder / "after", np.uint8)
    return [array(output.name) for output in program.run.outputs]


def portable(source):
    """The same IR, with x86's intrinsics spelt out as Intel's manual defines them."""
    source = emulated(source)
    calls = re.findall(r"= call (<(\d+) x (\w+)>) @llvm\.(x86\.[\w.]+)\(", source)
    source = re.sub(r"(?m)^declare .* @llvm\.x86\..*$", "", source).replace("@llvm.x86.", "@x86.")
    for vector, lanes, element, name in dict.fromkeys(calls):
        define = _scalef if "scalef" in name else _bfloat_dot if "bf16" in name else _dot
        source += f"\ndefine internal {vector} @{name}{define(name, int(lanes), element)}\n"
    return source


def _dot(name, lanes, element):
    """Sums in 16 bits saturate."""
    bits, accumulates = int(element[1:]), "vpdp" in name
    terms = 4 if "vpdpbusd" in name else 2
    sums, wide = f"<{lanes} x i32>", f"<{lanes * terms} x i32>"
    fields = f"<{lanes * terms} x i{bits // terms}>"
    lines = [
        f"%x = {'zext' if bits // terms == 8 else 'sext'} {fields} %a to {wide}",
        f"%y = sext {fields} %b to {wide}",
        f"%products = mul {wide} %x, %y",
        f"%sum0 = add {sums} {'%start' if accumulates else 'zeroinitializer'}, zeroinitializer",
    ]
    for n in range(terms):
        picks = ", ".join(f"i32 {lane * terms + n}" for lane in range(lanes))
        lines.append(f"%term{n} = shufflevector {wide} %products, {wide} poison, {sums} <{picks}>")
        lines.append(f"%sum{n + 1} = add {sums} %sum{n}, %term{n}")
    result = f"{sums} %sum{terms}"
    if bits == 16:
        lines += [
            f"%low = call {sums} @llvm.smin.v{lanes}i32({result}, {sums} splat (i32 32767))",
            f"%both = call {sums} @llvm.smax.v{lanes}i32({sums} %low, {sums} splat (i32 -32768))",
            f"%short = trunc {sums} %both to <{lanes} x i16>",
        ]
        result = f"<{lanes} x i16> %short"
    start = f"{sums} %start, " * accumulates
    return "\n".join([f"({start}{fields} %a, {fields} %b) {{", *lines, f"ret {result}}}"])


def _bfloat_dot(name, lanes, _):
    sums, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    fields = f"<{2 * lanes} x bfloat>"
    lines = [f"%{x}.words = bitcast {fields} %{x} to {words}" for x in "ab"]
    for n, (how, by) in enumerate((("and", -65536), ("shl", 16))):
        for x in "ab":
            lines.append(f"%{x}.bits{n} = {how} {words} %{x}.words, splat (i32 {by})")
            lines.append(f"%{x}{n} = bitcast {words} %{x}.bits{n} to {sums}")
        lines.append(f"%term{n} = fmul {sums} %a{n}, %b{n}")
        lines.append(f"%sum{n + 1} = fadd {sums} %sum{n}, %term{n}")
    return "\n".join(
        [f"({sums} %sum0, {fields} %a, {fields} %b) {{", *lines, f"ret {sums} %sum2}}"]
    )


def _scalef(name, lanes, element):
    real, whole, bits = f"<{lanes} x {element}>", f"<{lanes} x i32>", max(lanes, 8)
    suffix = f"v{lanes}f{32 if element == 'float' else 64}.v{lanes}i32"
    rounding = ", i32 %rounding" * name.endswith("512")
    first = ", ".join(f"i32 {lane}" for lane in range(lanes))
    return f"""({real} %x, {real} %n, {real} %otherwise, i{bits} %mask{rounding}) {{
      %power = call {whole} @llvm.fptosi.sat.v{lanes}i32.{suffix.partition(".")[0]}({real} %n)
      %scaled = call {real} @llvm.ldexp.{suffix}({real} %x, {whole} %power)
      %all = bitcast i{bits} %mask to <{bits} x i1>
      %wanted = shufflevector <{bits} x i1> %all, <{bits} x i1> poison, {whole} <{first}>
      %result = select <{lanes} x i1> %wanted, {real} %scaled, {real} %otherwise
      ret {real} %result
    }}"""

"""Links objects and C into a shared library, for this machine's architecture or the other."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from registry.errors import TargetError
from registry.target import Target

_EXPORTS = "{ global: tunebook_*; local: *; };"
_COMPILING = ("-shared", "-fPIC", "-O2", "-s", "-std=gnu11")
# The pool's threads never end, so the library must never be unloaded.
_LINKING = "-Wl,-z,nodelete,-z,noexecstack,--as-needed,--version-script=exports"


def c_compiler(machine: str) -> list[str]:
    """`$CC`, the system's, or Zig's. The last needs no more than glibc 2.17 of its user."""
    is_ours = machine == Target.host().machine
    if is_ours and (chosen := os.environ.get("CC")):
        return shlex.split(chosen)
    if found := shutil.which(usual := "cc" if is_ours else f"{machine}-linux-gnu-gcc"):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.17"]
    raise TargetError(
        f"a library for {machine} needs a C compiler to link it: install {usual}, "
        "or pip install 'tunebook[c]'"
    )


def link(compiler: list[str], parts: Iterable[Path], headers: Path, library: Path) -> None:
    library.with_name("exports").write_text(_EXPORTS)
    command = [*compiler, *_COMPILING, _LINKING, "-I", str(headers), "-o", library.name]
    command += [*map(str, parts), "-lm", "-lpthread", "-ldl"]
    try:
        done = subprocess.run(command, cwd=library.parent, capture_output=True, text=True)
    except OSError as error:
        raise TargetError(f"cannot run {compiler[0]}: {error.strerror}") from None
    if done.returncode:
        raise TargetError(f"{shlex.join(compiler)} could not link the library:\n{done.stderr}")

"""A stand-in for the NVIDIA driver, under real pycuda. It says nothing about speed.

`environment` gives the variables under which a Python process, and each that it starts, finds it.
`driver.py` is the driver itself. The library built here only forwards calls to it.
"""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[4]
VARIABLE = "TUNEBOOK_STANDIN_DIR"
MOST_ARGUMENTS = 11  # Those of cuLaunchKernel


def missing():
    """What the stand-in needs and this machine lacks."""
    programs = [name for name in ("g++", "nm") if not shutil.which(name)]
    return programs + [name for name in ("pycuda", "cuda") if not importlib.util.find_spec(name)]


def environment(folder):
    """Build the library in `folder`, which will also hold the cubins' twins and the code cache."""
    pycuda = Path(importlib.util.find_spec("pycuda").origin).parent
    needed = subprocess.check_output(["nm", "-D", "-u", *pycuda.glob("_driver*.so")], text=True)
    names = {*re.findall(r"\bcu[A-Z]\w+", needed + (HERE / "driver.py").read_text())}
    arguments = [f"a{n}" for n in range(MOST_ARGUMENTS)]
    parameters = ", ".join(f"long {argument}" for argument in arguments)
    # Once Python is gone there is no `forward`, and pycuda's last calls succeed.
    source = 'extern "C" {\nint (*forward)(const char*, long*);\n'
    for name in sorted(names):
        source += f"int {name}({parameters}) {{ long a[] = {{{', '.join(arguments)}}};"
        source += f' return forward ? forward("{name}", a) : 0; }}\n'
    command = ["g++", "-x", "c++", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]
    subprocess.run(
        [*command, Path(folder, "libcuda.so.1")], input=source + "}", text=True, check=True
    )
    paths = [str(HERE / "startup"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        VARIABLE: str(folder),
        "TUNEBOOK_CACHE_DIR": str(Path(folder, "cache")),
        "PYTHONPATH": os.pathsep.join(paths),
    }

"""What the cache of compiled code tells apart, and that a second start compiles nothing."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from registry import Schedule, Target, Workload, ops, te
from registry.workload.scalar import index
from tuner.kernel import code
from tuner.kernel.compile import build
from tuner.runtime import jit
from tuner.runtime.encoding import decoded, encoded
from tuner.runtime.program import Argument, Function, Program

START = """
import sys, numpy as np, tuner
from tuner.runtime import jit
from tuner.backends.cpu import codegen
if sys.argv[1] == "warm":
    del jit.compile_object, codegen.generate
x, w = np.ones((40, 300), "float32"), np.ones((70, 300), "float32")
kernel = tuner.compile("relu(dense(f32[40,300], const.f32[70,300]))", constants={"x1": w})
assert (kernel(x) == 300).all() and "define" in kernel.source
"""


def test_racing_first_starts_leave_a_second_nothing_to_compile(empty_cache):
    def start(mode, seed):
        environment = {**os.environ, "PYTHONHASHSEED": str(seed)}
        return subprocess.Popen([sys.executable, "-c", START, mode], env=environment)

    assert [each.wait() for each in [start("cold", 1), start("cold", 2)]] == [0, 0]
    assert start("warm", 3).wait() == 0
    assert len(os.listdir(empty_cache / "code")) == 4  # The kernel, the entry, tapes and the pool


def dense(names="xw", title=None):
    x = te.placeholder((3, 8), "float32", name=names[0])
    w = te.placeholder((5, 8), "float32", name=names[1], constant=True)
    return Workload([x, w], [ops.dense(x, w)], title)


def test_whatever_changes_the_program_changes_the_key(empty_cache, monkeypatch):
    def is_new(schedule, constants=()):
        before = set(empty_cache.glob("code/*"))
        code._cached.cache_clear()
        code.code_of(schedule, constants)
        return set(empty_cache.glob("code/*")) != before

    split = Schedule(dense())
    split.anchor.split(split.anchor.loops[0], 2)
    assert is_new(Schedule(dense()))
    assert not is_new(Schedule(dense(title="another layer")))
    assert is_new(Schedule(dense()), ["w"])
    assert is_new(Schedule(dense("wx")))
    assert is_new(split)
    assert is_new(Schedule(dense(), f"cpu -threads={Target.host().threads + 1}"))
    features = jit._features(Target.host(), True)
    monkeypatch.setattr(jit, "_features", lambda *_: features + ",-crc32")
    assert is_new(Schedule(dense()))
    jit._compiling_machine.cache_clear()


def test_a_damaged_kernel_is_compiled_again(empty_cache):
    x, w = np.ones((3, 8), "float32"), np.ones((5, 8), "float32")
    first = build(Schedule(dense()), {"w": w})
    for path in empty_cache.glob("code/*"):
        path.write_bytes(path.read_bytes()[:-9])
    code._cached.cache_clear()
    second = build(Schedule(dense()), {"w": 2 * w})
    assert second.source == first.source and (second(x) == 16).all()


def test_a_program_survives_json():
    n, m = index.dim("n").index, index.dim("m").index
    shape = (3, n * m + 1, index.maximum((n - 3) // 2, 0))
    function = Function("run", (Argument("tuple\n", shape, "int8"),), (), (), n % 7)
    program = Program("text", function, None)
    assert decoded(json.loads(json.dumps(encoded(program)))) == program
    with pytest.raises(TypeError, match="cannot hold"):
        encoded(index.Var("i", 3))

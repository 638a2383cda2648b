"""Tuning and the library for C compile a kernel's functions apart."""

import numpy as np

from registry import Target, Workload, te
from registry.rules import default_schedule
from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.codegen import generate
from tuner.runtime import jit
from tuner.runtime.entry import as_callable


def test_functions_that_share_a_helper_are_compiled_apart():
    angles, k = te.placeholder((300, 700)), te.reduce_axis(700)
    sums = te.compute((300,), lambda i: te.sum(te.sin(angles[i, k]), k))
    workload = Workload([angles], [te.compute((300,), lambda i: te.sin(sums[i]))])
    program, backend = generate(default_schedule(workload)), CpuBackend()
    backend.become_worker()
    objects = backend.build(program, Target.host())
    assert "define internal" in program.source and len(objects) > 1
    x = np.zeros((300, 700), "float32")
    x[:, 0] = np.geomspace(1, 1e7, 300)
    kernel = as_callable(jit.load(objects, Target.host()), program.run, ())
    np.testing.assert_allclose(kernel(x), np.sin(np.sin(x[:, 0].astype("d"))), atol=1e-6)

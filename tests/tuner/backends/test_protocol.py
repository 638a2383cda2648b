"""A third back end needs nothing but the protocol.

This one hands each workload to the reference interpreter. Its memory is its own, as a GPU's is, so
nothing works unless every array goes through it. Run as a program, this file is its worker.
"""

import json
import time

import numpy as np
import pytest

import tuner
from registry import Registry, Workload, dispatch
from registry.target import KINDS, Kind
from tuner.backends.choice import BACKENDS
from tuner.backends.protocol import Backend
from tuner.measure.measurer import Measurer
from tuner.measure.workers import main as worker
from tuner.reference.interpreter import evaluate
from tuner.runtime.program import Argument, Function, Program

NAME = "tests.tuner.backends.test_protocol"
MEMORY = bytearray(1 << 24)


def at(address, argument):
    return np.ndarray(argument.shape, argument.dtype, MEMORY, address)


class ToyBuffer:
    end = 0

    def __init__(self, size):
        self.address = ToyBuffer.end
        ToyBuffer.end += size + -size % 64

    def write(self, array):
        at(self.address, array)[...] = array

    def read(self, array):
        array[...] = at(self.address, array)


class ToyModule:
    def __init__(self, code, constants):
        self.code, self.constants = code, {name: x.copy() for name, x in constants.items()}
        self.workload = Workload.from_json(json.loads(code.objects[0])["workload"])

    def entry(self, sizes):
        workload = self.workload.bind(**{name: sizes[name] for name in self.workload.dims})

        def call(*arrays):
            rest = iter(arrays)
            known = self.constants
            inputs = [known[x.name] if x.name in known else next(rest) for x in workload.inputs]
            return evaluate(workload, inputs)[0].astype(workload.outputs[0].dtype)

        return call

    def stopwatch(self, sizes, addresses):
        run = self.code.program.run.at(sizes)
        return ToyStopwatch(self.entry(sizes), list(map(at, addresses, run.inputs + run.outputs)))


class ToyStopwatch:
    def __init__(self, call, arrays):
        self.call, self.arrays = call, arrays

    def run(self, calls):
        start = time.perf_counter()
        for _ in range(calls):
            self.arrays[-1][...] = self.call(*self.arrays[:-1])
        return time.perf_counter() - start

    def check(self):
        return self.run(1)


class ToyPipeline:
    native = None

    def __init__(self, steps):
        self.steps, self.dims = steps, {a: b for step in steps for a, b in step.dims.items()}

    def times(self, frame):
        sizes = {name: int(frame[register]) for name, register in self.dims.items()}
        chosen = (step.variants[frame[step.choice]] for step in self.steps)
        return [module.stopwatch(sizes, frame[places]).run(1) for module, places in chosen]

    def run(self, frame):
        self.times(frame)


class ToyBackend(Backend):
    compiler = "toy 1"
    allocate, pipeline = ToyBuffer, ToyPipeline

    def render(self, schedule, constants, within):
        workload = schedule.workload
        passed = [x for x in workload.inputs if x.name not in constants]
        sides = (
            tuple(Argument(x.name, x.shape, x.dtype) for x in side)
            for side in (passed, workload.outputs)
        )
        source = json.dumps({"workload": workload.to_json(), "trace": schedule.trace})
        return Program(source, Function("run", *sides, dims=workload.dims), None)

    def toolchain(self, target):
        return "the interpreter"

    def build(self, program, target):
        return [program.source.encode()]

    def assembly(self, program, target):
        return program.source

    def load(self, code, target, constants, held):
        return ToyModule(code, constants)


def install(patch):
    patch.setitem(KINDS, "toy", Kind())
    patch.setitem(BACKENDS, "toy", f"{NAME}:ToyBackend")
    patch.setattr(Measurer, "worker_module", NAME)


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    install(monkeypatch)


@pytest.mark.parametrize("rows", ["3", "n"])
def test_it_compiles_a_kernel(rows):
    x, w = (np.random.default_rng(0).random(shape, "float32") for shape in [(3, 8), (5, 8)])
    kernel = tuner.compile(f"dense(f32[{rows},8], const.f32[5,8])", "toy", constants={"x1": w})
    assert '"trace"' in kernel.source
    np.testing.assert_allclose(kernel(x), x @ w.T, rtol=1e-5)


def test_it_tunes_verifies_and_runs_a_model(tmp_path):
    networks = pytest.importorskip("tests.tuner.frontends.onnx.networks")
    path = networks.residual(tmp_path / "residual.onnx")
    model, inputs = tuner.load_onnx(path, {"batch": 1}), {"image": networks.floats(1, 3, 8, 8)}
    with Registry(":memory:") as db:
        results = tuner.tune(model, db, target="toy", trials=2)
        assert {(r.error, r.best.compiler) for r in results} == {(None, "toy 1")}
        assert {verdict.status for verdict in tuner.verify(db, model.tasks[0].workload)} == {"ok"}
        with dispatch(db):
            run, dynamic = tuner.compile(model, "toy"), tuner.compile(tuner.load_onnx(path), "toy")
    networks.assert_right(run, path, inputs)
    networks.assert_right(dynamic, path, {"image": networks.floats(3, 3, 8, 8)})
    assert {layer.resolution.kind for layer in run.profile(inputs, runs=1)} == {"exact"}


if __name__ == "__main__":
    install(pytest.MonkeyPatch())
    worker.main()

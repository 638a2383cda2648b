"""Every name that the manual of release 0.1 documents. Programs rely on them, so none may go."""

import importlib
import inspect
import re
from pkgutil import resolve_name

import numpy as np
import pytest
import typer

import tuner
from registry import Registry, Schedule, Target, Workload, dispatch, resolve
from registry.exchange import export_records, import_records
from registry.rules import RULES, derive
from tuner.cli.app import app

MODULES = {
    "registry": "Record Registry Resolution Schedule ScheduleError Target Task TunebookError "
    "Workload dispatch ops resolve te",
    "registry.dispatch": "MissWarning",
    "registry.errors": "ArgumentError DispatchError RegistryError ScheduleError SpecError "
    "TargetError TunebookError TuningError WorkloadError",
    "registry.exchange": "export_records import_records tvm_database",
    "registry.rules": "GPU_RULES RULES derive mutate",
    "registry.store": "DamagedRecordWarning upgrade",
    "registry.store.rehash": "rehash",
    "registry.workload.files": "read_workloads write_workloads",
    "registry.workload.ops": "avg_pool2d cast clip conv1d conv2d conv2d_transpose conv3d dense "
    "einsum exp gelu layer_norm matmul max max_pool2d mean relu reshape sigmoid softmax sqrt sum "
    "take tanh transpose",
    "registry.workload.te": "abs cast compute dim erf exp floor log max maximum min minimum "
    "placeholder reduce_axis round sqrt sum tanh where",
    "tuner": "compile load_onnx tune tune_on_miss verify write_report",
    "tuner.cli": "main",
}
PACKAGES = {
    "registry": "gpu lazy schedule target workload",
    "tuner": "cpu cuda graph kernel lower measure search",
}
# Each may be given by name, and those before a `*` by position too.
FUNCTIONS = {
    "registry:Registry": "location * readonly retry_seconds",
    "registry:Registry.backup": "path",
    "registry:Registry.best": "workload target",
    "registry:Registry.commit": "schedule * seconds",
    "registry:Registry.commit_manual": "workloads schedule_fn target",
    "registry:Registry.prune": "keep * dry_run",
    "registry:Registry.records": "workload target * limit",
    "registry:Schedule": "workload target",
    "registry:Task": "workload target * name weight",
    "registry:Workload": "inputs outputs name",
    "registry:Workload.parse": "* name",
    "registry:dispatch": "* share on_miss",
    "registry:resolve": "workload target",
    "registry:te.compute": "shape * name",
    "registry:te.placeholder": "shape dtype * name constant",
    "registry:te.reduce_axis": "* name",
    "registry:te.sum": "* axis",
    **{f"registry:ops.conv{n}d": "x w stride padding dilation groups * layout" for n in (1, 2, 3)},
    **{f"registry:ops.{n}_pool2d": "x kernel stride padding * layout" for n in ("avg", "max")},
    **{f"registry:ops.{name}": "x axis keepdims" for name in ("max", "mean", "sum")},
    "registry:ops.cast": "x dtype",
    "registry:ops.clip": "x min max",
    "registry:ops.conv2d_transpose": "x w stride padding output_padding * layout",
    "registry:ops.dense": "x w",
    "registry:ops.layer_norm": "x weight bias eps",
    "registry:ops.matmul": "a b",
    "registry:ops.reshape": "x shape",
    "registry:ops.softmax": "x axis",
    "registry:ops.take": "x indices axis",
    "registry:ops.transpose": "x axes",
    "registry.exchange:export_records": "db destination * format best overwrite",
    "registry.exchange:import_records": "db source",
    "registry.exchange:tvm_database": "db * target",
    "registry.rules:derive": "workload target decisions rules",
    "registry.rules:mutate": "schedule rng",
    "registry.store:upgrade": "address",
    "registry.workload.files:read_workloads": "path",
    "registry.workload.files:write_workloads": "path workloads",
    "tuner:compile": "workload target * constants schedule",
    "tuner:load_onnx": "* dims",
    "tuner:tune": "workloads db * trials seconds target dims seed tolerance timeout progress "
    "inputs rules ray",
    "tuner:tune_on_miss": "db * trials",
    "tuner:verify": "db * top dry_run",
    "tuner:write_report": "db destination * overwrite",
}
PRIMITIVES = {
    "bind": "loop axis",
    "cache_read": "operand at",
    "cache_write": "at",
    "compute_at": "loop",
    "fuse": "",
    "inline": "into",
    "pack": "operand at",
    "parallel": "loop",
    "prefetch": "operand loop distance",
    "reorder": "",
    "rewrite": "name",
    "rfactor": "loop",
    "split": "loop",
    "tensorize": "loop instruction",
    "unroll": "loop",
    "vectorize": "loop",
}
COMMANDS = {
    "tune": "--trials --seconds --target --dim --seed --tolerance --timeout --ray --quiet -q",
    "bench": "--target --dim --rounds",
    "explain": "--target --dim --share --no-share --loops",
    "list": "--name --hash --family --target --dialect --origin --run --since --until --top "
    "--history --failures --runs --limit",
    "show": "--target --as",
    "pin": "--target",
    "unpin": "--target",
    "verify": "--target --top --tolerance --timeout --dry-run",
    "prune": "--keep --top --target --dialect --dry-run",
    "import": "",
    "export": "--output -o --target --best --format --force",
    "report": "--output -o --name --target --force",
    "db upgrade": "",
    "db check": "",
    "db backup": "--output -o",
}
SPEC = "relu(dense(f32[n,8], const.f32[4,8]))"


def assert_has(thing, names):
    assert [name for name in names.split() if not hasattr(thing, name)] == [], thing


def assert_takes(function, arguments):
    taken = {k: v for k, v in inspect.signature(function).parameters.items() if k != "self"}
    ordered = [name for name, p in taken.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    first = arguments.partition("*")[0].split()
    assert ordered[: len(first)] == first
    assert set(re.findall(r"\w+", arguments)) <= taken.keys()


@pytest.mark.parametrize("module", MODULES)
def test_modules_have_their_names(module):
    assert_has(importlib.import_module(module), MODULES[module])


@pytest.mark.parametrize("name", [f"{p}.{n}" for p in PACKAGES for n in PACKAGES[p].split()])
def test_the_packages_of_the_architecture_import(name):
    assert importlib.import_module(name).__name__ == name


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_take_their_arguments(name):
    assert_takes(resolve_name(name), FUNCTIONS[name])


@pytest.mark.parametrize("name", PRIMITIVES)
def test_stages_have_their_primitives(name):
    assert_takes(getattr(Schedule(SPEC).anchor, name), PRIMITIVES[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_take_their_flags(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    flags = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
    assert {"--db", "--json", *COMMANDS[name].split()} <= flags


def test_workloads_schedules_and_rules_have_their_attributes():
    workload = Workload.parse(SPEC).bind(n=2)
    assert_has(workload, "inputs outputs stages name hash family_hash anchor_hash flops dims")
    assert_has(workload, "to_json from_json")
    assert_has(workload.inputs[0], "name shape dtype constant")
    assert_has(Target.parse("cuda -arch=sm_90"), "limits")
    choosers = []
    schedule = derive(workload, "cpu", {}, (lambda _, choose: choosers.append(choose), *RULES))
    assert_has(choosers[0], "whether one_of")
    assert_has(schedule, "anchor stage trace decisions to_python")
    assert_has(schedule.anchor, "loops operands")


def test_results_records_and_kernels_have_their_attributes(tmp_path):
    with Registry(tmp_path / "a.db") as db:
        (result,) = tuner.tune(SPEC, db, trials=1, dims={"n": [2]}, progress=False)
        assert_has(result, "task best default_seconds speedup trials new_trials failures stop")
        assert_has(result, "reason error")
        assert_has(result.task, "workload target name weight")
        assert_has(result.best, "id workload target schedule seconds score origin status error")
        assert_has(result.best, "pinned created")
        assert_has(db, "commit_many workloads targets close failures runs record pin unpin check")
        filters = {"name": "*", "origin": "tuned", "dialect": "tunebook", "target": "cpu"}
        filters |= dict.fromkeys(("workload", "family", "run", "since", "until"))
        assert list(db.find(top=1, retired=False, **filters)) == [result.best]
        export_records(db, tmp_path / "a.jsonl")
        report = import_records(db, tmp_path / "a.jsonl")
        assert_has(report, "added present skipped pins_declined problems")
        with dispatch(db) as block:
            resolution = resolve(result.task.workload)
            dynamic = tuner.compile(SPEC, constants={"x1": np.ones((4, 8), "float32")})
            kernel = dynamic.at(n=2)
            assert dynamic.resolution_for(n=2).kind == "exact"
    assert_has(block, "resolutions misses untuned write_untuned")
    assert_has(resolution, "kind task schedule record candidates nearest missed explain")
    assert_has(kernel, "resolution source assembly")
    out = np.empty((2, 4), "float32")
    assert kernel(np.ones((2, 8), "float32"), out=out) is out and (out == 8).all()


def test_cuda_kernels_have_their_attributes():
    pytest.importorskip("cuda.bindings.nvrtc")
    kernel = tuner.compile("relu(f32[8])", "cuda -arch=sm_90")
    assert_has(kernel, "resolution source assembly cubin stopwatch")


def test_models_have_their_attributes(tmp_path):
    networks = pytest.importorskip("tests.tuner.frontends.onnx.networks")
    model = tuner.load_onnx(networks.residual(tmp_path / "model.onnx"), dims={"batch": 1})
    assert_has(model, "inputs outputs dims layers tasks")
    assert_has(model.layers[0], "name workload")
    assert_has(model.tasks[0], "workload weight")
    inputs = {name: np.zeros(x.shape, x.dtype) for name, x in model.inputs.items()}
    name, seconds, resolution = tuner.compile(model).profile(inputs)[0]
    assert (name, seconds > 0, resolution.kind) == (model.layers[0].name, True, "default")

"""Kernels for CPUs other than this one: they fit, they are right, and they are never run here."""

import random
import re

import pytest

import tuner
from registry import Target, Workload
from registry.errors import TargetError
from registry.rules import default_schedule, sample
from registry.target import host
from tests.tuner.foreign import require_qemu, run_on_arm
from tests.tuner.random_cases import random_workload
from tests.tuner.test_random_schedules import check_seed
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled
def test_aarch64_kernels_and_their_thread_pool_are_right_under_qemu(seed, tmp_path):
    require_qemu()
    rng = random.Random(seed)
    workload = random_workload(rng)
    schedule = sample(workload, "cpu -mcpu=neoverse-n1 -threads=3", rng)
    inputs = sample_inputs(workload, seed)
    assert mismatch(run_on_arm(schedule, inputs, tmp_path), evaluate(workload, inputs)) is None


@pytest.mark.parametrize("seed", range(1000, 1030))
@pytest.mark.sampled
def test_avx512_code_is_right_on_any_host(seed):
    check_seed(seed, [Target.parse("cpu -mcpu=icelake-server -threads=2")])


@pytest.mark.parametrize("cpu", ["haswell", "icelake-server", "neoverse-n1"])
@pytest.mark.parametrize(
    "spec",
    [
        "matmul(f32[256,256], f32[256,256])",
        "dense(f32[127,509], const.f32[769,509])",
        "conv2d(f32[1,64,28,28], const.f32[64,64,3,3], padding=1)",
        "conv2d(f32[1,64,27,27], const.f32[192,64,5,5], padding=2)",
        "conv2d(f32[1,3,224,224], const.f32[64,3,7,7], stride=2, padding=3)",
        "conv3d(f32[1,54,8,28,28], const.f32[54,1,3,3,3], padding=1, groups=54)",
        "conv2d(f32[1,96,28,28], const.f32[96,1,7,7], padding=3, groups=96)",
        "conv2d(f32[1,96,56,56], const.f32[96,1,7,7], padding=3, stride=2, groups=96)",
        "dense(u8[128,768], const.i8[768,768])",
    ],
)
def test_register_tiles_fit_the_registers(spec, cpu):
    schedule = default_schedule(Workload.parse(spec), f"cpu -mcpu={cpu}", strict=True)
    text = jit.assembly(generate(schedule).source, schedule.target)
    # From a label to the branch back to it, with no other label between.
    loops = re.findall(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\t(?:\w+, )?\1$", text)
    innermost = [body for _, body in loops]
    products = [loop for loop in innermost if re.search(r"fmadd|fmla|pmadd|dpbusd|sdot", loop)]
    assert products
    assert not any(re.search(r"mm\d+, .*\(%rsp\)|st[rp]\tq.*\[sp", loop) for loop in products)


@pytest.mark.parametrize(
    ("cpu", "feature"),
    [("icelake-server", "avx512vnni"), ("alderlake", "avxvnni"), ("neoverse-n1", "dotprod")],
)
def test_a_kernel_for_features_that_the_host_lacks_is_refused(cpu, feature, monkeypatch):
    features = {**host.features(), feature: False}
    monkeypatch.setattr(host, "features", lambda: features)
    monkeypatch.setattr(jit, "_missing", jit._missing.__wrapped__)
    target = Target.parse(f"cpu -mcpu={cpu}")
    lacks = feature if target.machine == Target.host().machine else "architecture"
    with pytest.raises(TargetError, match=f"cannot run here: this machine lacks .*{lacks}"):
        tuner.compile("dense(u8[4,8], i8[4,8])", target)

"""What is refused before Ray is even imported."""

import sys

import pytest

import tuner
from registry import Task
from registry.errors import ArgumentError, TargetError, TuningError

SPEC = "relu(f32[8])"


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    """So even a broken check cannot start or contact anything."""
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize(
    "address",
    ["local", "", " ", "local://", "ray://127.0.0.1:1", ":1", "localhost", "localhost:99999", True],
)
def test_an_address_that_could_start_a_cluster_is_refused(address):
    with pytest.raises(ArgumentError, match=r"HOST:PORT.*never starts one"):
        tuner.tune(SPEC, ":memory:", ray=address)


def test_auto_does_not_follow_the_environment_to_a_new_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ArgumentError, match=r"\$RAY_ADDRESS must be"):
        tuner.tune(SPEC, ":memory:", ray="auto")


@pytest.mark.parametrize("address", ["auto", "127.0.0.1:6379", "localhost:1", "[::1]:6379"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_missing_ray_names_the_extra(address, target):
    with pytest.raises(TuningError, match=r"tunebook\[ray\]"):
        tuner.tune(SPEC, ":memory:", ray=address, target=target)


def test_targets_are_checked_first():
    with pytest.raises(TargetError, match="unknown target"):
        tuner.tune(SPEC, ":memory:", ray="auto", target="tpu")
    with pytest.raises(ArgumentError, match="either CPUs or GPUs"):
        tuner.tune([SPEC, Task(SPEC, "cuda -arch=sm_90")], ":memory:", ray="auto")

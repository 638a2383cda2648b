"""A real Ray cluster. The checks are in on_ray.py, which runs where only loopback exists."""

import importlib.util
import subprocess
import sys

import pytest

from tests.registry.store.support import ROOT
from tests.tuner.measure.fleet import on_ray, sealed


@pytest.fixture(scope="module")
def transcript(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if obstacle := sealed.obstacle():
        pytest.skip(
            "this machine can make no network namespace with nothing but loopback, which a Ray "
            f"head needs since it contacts cloud metadata addresses: {obstacle}"
        )
    path = tmp_path_factory.mktemp("ray") / "transcript"
    with path.open("w") as output:
        command = [*sealed.UNSHARE, sys.executable, "-m", on_ray.__name__]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        try:
            process.wait(900)
        finally:
            sealed.kill(process)
    return path.read_text()


@pytest.mark.parametrize("check", [check.__name__ for check in on_ray.CHECKS])
@pytest.mark.slow
def test_on_a_real_cluster(transcript, check):
    assert f"passed {check}" in transcript, transcript


def test_ray_is_not_started_where_there_is_a_network(monkeypatch):
    monkeypatch.setattr(sealed.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="refusing to start Ray"):
        sealed.require_sealed()

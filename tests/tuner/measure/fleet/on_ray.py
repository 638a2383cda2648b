"""The program that test_ray.py runs in a sealed network namespace: one cluster, several checks.

It prints each check's name once that has passed.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tuner
from registry import Registry, Target, Workload
from registry.errors import TuningError
from tests.tuner.measure.fleet import sealed
from tests.tuner.measure.fleet.sealed import ADDRESS, until
from tuner.measure.fleet import cluster, node
from tuner.search.fingerprint import fingerprint

SPECS = [f"dense(f32[{n},32], const.f32[48,32])" for n in (8, 12, 20)]
CORES = sorted(os.sched_getaffinity(0))
ONE, TWO = Target.parse("cpu -threads=1"), Target.parse("cpu -threads=2")


@contextlib.contextmanager
def command(*arguments):
    sealed.require_sealed()
    program = [sys.executable, "-c", "from tuner.cli import main; exit(main())", "tune", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*program, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            sealed.kill(process)


def timing_workers(ray_node):
    found = []
    for pid in sealed.family(ray_node.pid):
        with contextlib.suppress(OSError):
            if b"tuner.measure.workers.main\0time" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


def no_cluster_is_started(nodes, folder):
    with pytest.raises(TuningError, match=f"cannot join the Ray cluster at {ADDRESS}"):
        tuner.tune(SPECS, ":memory:", ray=ADDRESS)
    assert sealed.family(os.getpid()) == [os.getpid()]


def a_node_is_killed_in_mid_run(nodes, folder):
    head, other = nodes.add(CORES[:1]), nodes.add(CORES[-1:])
    path, trials = folder / "killed.db", 16
    with Registry(path) as db:
        with command(*SPECS, "--db", path, "--trials", trials, "--ray", ADDRESS) as run:

            def both_are_measuring():
                assert run.poll() is None, run.communicate()
                begun = all(db.records(Workload.parse(spec)) for spec in SPECS)
                return begun and timing_workers(head) and timing_workers(other)

            until(both_are_measuring, "both nodes measure")
            before = {record.original or record.id for record in db.records()}
            sealed.kill(other)
            output, errors = run.communicate(timeout=300)
        assert run.returncode == 0, errors
        assert "warning: lost node" in errors and "Traceback" not in errors, errors
        assert [(r["trials"], r["target"]) for r in json.loads(output)] == [(trials, str(ONE))] * 3
        for spec in SPECS:
            records = db.history(Workload.parse(spec), ONE)
            assert len({fingerprint(r.schedule) for r in records}) == len(records) == trials
            assert all(record.status == "ok" and record.seconds for record in records)
        assert before < {record.original or record.id for record in db.records()}
    until(lambda: not timing_workers(head), "the workers have ended")


def sigterm_frees_the_machines(nodes, folder):
    path = folder / "stopped.db"
    with Registry(path) as db, command(*SPECS, "--db", path, "--ray", ADDRESS) as run:
        until(lambda: db.records() or run.poll() is not None, "a trial is stored")
        run.terminate()
        _, errors = run.communicate(timeout=120)
        assert (run.returncode, "Traceback" in errors) == (128 + signal.SIGTERM, False), errors
    until(lambda: not timing_workers(nodes.nodes[0]), "the workers have ended")


def a_mixed_fleet_tunes_each_kind(nodes, folder):
    nodes.add(CORES[:2], "--num-gpus=2")
    with Registry(":memory:") as db, pytest.warns(UserWarning, match="share cores"):
        results = tuner.tune(SPECS[0], db, trials=2, ray=ADDRESS)
        kinds = [ONE, TWO][: len(CORES)]
        assert [(r.best.target, r.trials) for r in results] == [(kind, 2) for kind in kinds]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def actors_own_whole_nodes_or_whole_gpus(nodes, folder):
    import ray

    def devices(_):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    ray.init(ADDRESS)  # The caller's own connection, which is used and left open.
    with cluster.joined("auto", gpus=True) as discover:
        links = discover()
        assert sorted(link.call("__ray_call__", devices).result(120) for link in links) == [
            "0",
            "1",
        ]
    with cluster.joined(ADDRESS, gpus=False) as discover:
        assert len([link.call("proceed").result(120) for link in discover()]) == 2
        until(lambda: not ray.available_resources().get("CPU"), "no core is left for other jobs")
        assert discover() == []
    assert ray.is_initialized()


def the_manuals_example_runs(nodes, folder):
    page = (Path(__file__).parents[4] / "docs" / "tuning.md").read_text()
    (example,), names = re.findall(r"```py\n(.*?)```", page, re.DOTALL), {"tuner": tuner}
    with contextlib.chdir(folder):
        exec(example, names)
    assert {result.trials for result in names["results"]} == {4}


def another_version_is_refused(nodes, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node.llvmlite, "__version__", "0")
        with pytest.raises(TuningError, match=r"has llvmlite \S+, but the driver has 0"):
            tuner.tune(SPECS, ":memory:", ray="auto")


CHECKS = [
    no_cluster_is_started,
    a_node_is_killed_in_mid_run,
    sigterm_frees_the_machines,
    a_mixed_fleet_tunes_each_kind,
    actors_own_whole_nodes_or_whole_gpus,
    the_manuals_example_runs,
    another_version_is_refused,
]


def main():
    sealed.raise_loopback()
    # Not under pytest's folder: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        nodes = cleanup.enter_context(contextlib.closing(sealed.Cluster(folder)))
        for check in CHECKS:
            check(nodes, Path(folder))
            print("passed", check.__name__, flush=True)
        sys.modules["ray"].shutdown()


if __name__ == "__main__":
    main()

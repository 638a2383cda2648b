"""One driver and many machines, with no Ray in between."""

import signal
import threading
import time

import pytest

from registry import Registry, Target
from registry.errors import RegistryError, TuningError
from tests.tuner.measure.fleet.pretend import Pretend, dying_after, tune
from tests.tuner.search.fake import TARGET
from tuner.measure.fleet import fleet, node
from tuner.search.fingerprint import fingerprint

SPECS = [f"dense(f32[{n},64], const.f32[96,64])" for n in (16, 24, 40, 56, 72, 88)]
ARM = "cpu -mcpu=neoverse-n1 -threads=8"


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry


def assert_complete(db, results, trials):
    for result in results:
        records = db.history(result.task.workload, result.task.target)
        assert (result.stop, result.error, result.trials) == ("trials", None, trials)
        assert len({fingerprint(record.schedule) for record in records}) == len(records) == trials
        assert all(record.status == "ok" for record in records)


@pytest.mark.parametrize(
    ("count", "budget"), [(1, {}), (2, {}), (6, {}), (1, {"seconds": 1e4}), (6, {"seconds": 1e4})]
)
def test_all_machines_work_at_once(db, count, budget):
    """No node finishes its first batch until every node is in the middle of one."""
    meeting, met = threading.Barrier(3), set()

    def meet(node, method):
        if method == "proceed" and node not in met:
            met.add(node)
            meeting.wait(60)

    nodes = [Pretend(before=meet) for _ in range(3)]
    assert_complete(db, tune(nodes, SPECS[:count], db, trials=9, **budget), 9)
    assert met == set(nodes)
    assert sum(len(node.machine.trials) for node in nodes) == 9 * count


def test_rounds_grow_to_fill_the_machines_of_a_single_task(db):
    nodes = [Pretend() for _ in range(10)]
    assert_complete(db, tune(nodes, SPECS[:1], db, trials=41), 41)
    assert sorted(len(node.machine.trials) for node in nodes) == [4] * 9 + [5]


def test_each_kind_is_tuned_on_its_own_machines(db):
    nodes = [Pretend(), Pretend(ARM), Pretend()]
    results = tune(nodes, SPECS[:2], db, trials=5)
    assert [r.task.target for r in results] == [Target.parse(TARGET), Target.parse(ARM)] * 2
    assert_complete(db, results, 5)
    for machine in nodes:
        assert {schedule.target for schedule in machine.machine.trials} == {machine.target}


def test_a_target_picks_its_machines_or_says_what_there_is(db):
    nodes = [Pretend(), Pretend(ARM)]
    (result,) = tune(nodes, SPECS[:1], db, trials=3, target=str(nodes[1].target))
    assert (result.task.target, nodes[0].machine.trials) == (nodes[1].target, [])
    assert [node.ended for node in nodes] == [True, False]
    with pytest.raises(TuningError, match=r"fits the target 'cpu -mcpu=haswell'.*icelake.*neov"):
        tune(nodes, SPECS, db, trials=3, target="cpu -mcpu=haswell")


@pytest.mark.parametrize(("count", "after"), [(1, 1), (1, 3), (3, 0), (3, 6), (3, 10)])
def test_a_lost_machine_costs_no_finished_trial(db, count, after):
    def before(node, method):
        if method != "describe":
            dying_after(after)(node, method)

    nodes = [Pretend(before=before), Pretend()]
    with pytest.warns(UserWarning, match=f"lost {nodes[0].name}.*plug") as warned:
        results = tune(nodes, SPECS[:count], db, trials=10)
    assert_complete(db, results, 10)
    assert [len(node.machine.trials) for node in nodes] == [after, 10 * count - after]
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:lost node")
def test_losing_a_whole_kind_fails_only_its_tasks_and_they_resume(db, monkeypatch):
    monkeypatch.setattr(fleet, "PATIENCE_SECONDS", 0)
    results = tune([Pretend(), Pretend(ARM, dying_after(3))], SPECS[:2], db, trials=5)
    assert_complete(db, results[::2], 5)
    assert all("every machine of kind 'cpu -mcpu=neoverse" in r.error for r in results[1::2])
    again = tune([Pretend(), Pretend(ARM)], SPECS[:2], db, trials=5)
    assert_complete(db, again, 5)
    assert sum(result.new_trials for result in again) == 10 - 3


@pytest.mark.filterwarnings("ignore:lost node")
def test_a_replacement_takes_over(db, monkeypatch):
    monkeypatch.setattr(fleet, "_SECONDS_BETWEEN_LOOKS", 0)

    def replaced(node, method):
        dying_after(4)(node, method)
        if node.dead and len(nodes) == 1:
            nodes.append(Pretend())

    nodes = [Pretend(before=replaced)]
    assert_complete(db, tune(nodes, SPECS[:1], db, trials=9), 9)
    assert len(nodes[1].machine.trials) == 5


@pytest.mark.filterwarnings("ignore:lost node")
def test_a_deadly_trial_does_not_take_the_whole_fleet(db):
    nodes = [Pretend(before=lambda n, m: setattr(n, "dead", m != "describe")) for _ in range(5)]
    (result,) = tune(nodes, SPECS[:1], db, trials=4)
    assert "3 machines in turn were lost" in result.error
    assert sum(node.dead for node in nodes) == 3


def test_a_machine_that_hangs_does_not_outlast_the_time_limit(db, monkeypatch):
    monkeypatch.setattr(fleet, "LATE_SECONDS", 0.1)
    release = threading.Event()
    hung = Pretend(before=lambda node, method: method == "describe" or release.wait(120))
    try:
        (result,) = tune([hung], SPECS[:1], db, seconds=0.3)
        assert (result.stop, result.trials, hung.machine.trials) == ("seconds", 0, [])
    finally:
        release.set()


def test_deadlines_are_sent_on_the_machines_own_clock(db):
    far, deadlines = Pretend(clock=time.monotonic() + 1e6), []
    measure = far.machine.measure
    far.machine.measure = lambda *a, **k: (deadlines.append(k["deadline"]), measure(*a, **k))[1]
    tune([far], SPECS[:1], db, trials=1, seconds=1e4)
    assert deadlines == [pytest.approx(time.monotonic() + 1e6 + 1e4, abs=600)]


def test_an_error_on_a_machine_fails_only_its_task(db):
    def fault(schedule):
        if schedule.workload.outputs[0].shape[0] == 16:
            raise TuningError("no right result")

    nodes = [Pretend()]
    nodes[0].machine.fault = fault
    bad, good = tune(nodes, SPECS[:2], db, trials=4)
    assert bad.error == "no right result"
    assert_complete(db, [good], 4)


def test_ctrl_c_stops_every_lane_and_keeps_the_finished_trials(db):
    release, threads = threading.Event(), set()

    def stall(node, method):
        if len(node.machine.trials) == 4 and not release.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(120)

    def note_thread(_):
        threads.add(threading.current_thread())

    try:
        with pytest.raises(KeyboardInterrupt):
            tune([Pretend(before=stall)], SPECS[:2], db, trials=9, progress=note_thread)
        assert len(db.records()) == 4
        assert threads and not any(thread.is_alive() for thread in threads)
    finally:
        release.set()


def test_a_broken_registry_stops_every_lane(db):
    with pytest.raises(RegistryError, match="closed"):
        tune([Pretend(), Pretend()], SPECS, db, trials=9, progress=lambda _: db.close())


@pytest.mark.parametrize("name", ["tunebook", "compiler", "llvmlite", "source digest"])
def test_another_version_is_refused_before_any_trial(db, name):
    old = Pretend(versions=node.versions() | {name: "0.0.1"})
    with pytest.raises(TuningError, match=f"{old.name} has {name} 0.0.1, but the driver has"):
        tune([Pretend(), old], SPECS, db, trials=4)
    assert db.records() == []


def test_a_node_without_tunebook_is_named(db):
    def bare(node, method):
        raise RuntimeError("Traceback:\nModuleNotFoundError: No module named 'tuner'")

    with pytest.raises(TuningError, match=r"cannot measure \(ModuleNotFound.*Install on every"):
        tune([Pretend(before=bare)], SPECS, db, trials=4)


def test_nodes_on_the_same_cores_are_warned_of(db):
    nodes = [Pretend(kernel="one", cores=[0], threads=1) for _ in range(2)]
    with pytest.warns(UserWarning, match="share cores"):
        tune(nodes, SPECS[:1], db, trials=1)


def test_a_node_reads_targets_as_its_own():
    host, read = Target.host(), node.Node().target_for
    assert read("cpu", 3) == Target("cpu", host.name, host.isa, 3)
    assert read(f"cpu -mcpu={host.name} -threads=2", 3) == Target("cpu", host.name, host.isa, 2)
    assert read("cpu -threads=4", 3) is None
    assert read("cpu -mcpu=core2", 3) is None
    assert read("cuda -arch=sm_10", 3) is None

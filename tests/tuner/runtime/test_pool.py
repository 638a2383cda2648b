"""The native pool: coverage, worker numbers, sleep, fork, affinity and exit."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.tuner.runtime.programs import elementwise, native
from tuner.runtime import pool

INT = ctypes.c_int64
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, INT, INT, INT)
COUNT = "%old = atomicrmw fadd ptr %p0, float 1.0 monotonic"


@pytest.fixture
def many_cores(monkeypatch):
    """Lets the pool start eight threads on any machine."""
    cores = os.sched_getaffinity(0) | set(range(8))
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: cores)
        patch.setattr(pool.host, "within_quota", lambda threads: min(threads, 8))
        pool.parallel_for()
        patch.setattr(pool._pool.team, "value", None)  # An earlier test may have used PyTorch's.
        yield
    pool.parallel_for()


def region(task, count, threads):
    call = ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, INT, INT)(pool.parallel_for())
    call(TASK(lambda closure, *span: task(*span)), None, count, threads)


def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "tunebook\n"]


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 1000, 2**40 + 1])
def test_chunks_cover_the_range_once(many_cores, count, threads):
    chunks = []
    region(lambda *chunk: chunks.append(chunk), count, threads)
    chunks.sort()
    assert [0] + [end for _, end, _ in chunks] == [begin for begin, _, _ in chunks] + [count]
    assert all(begin < end and 0 <= worker < threads for begin, end, worker in chunks)


def test_each_worker_wakes_and_starts_on_its_own_share(many_cores):
    for _ in range(2):
        first, together = {}, threading.Barrier(8, timeout=30)

        def task(begin, end, worker, first=first, together=together):
            if worker not in first:
                first[worker] = begin
                together.wait()

        region(task, 800, 8)
        assert first == {worker: 100 * worker for worker in range(8)}
        time.sleep(0.02)


def test_a_region_inside_a_region_covers_its_range(many_cores):
    inner = []
    region(lambda *_: region(lambda a, b, _: inner.extend(range(a, b)), 10, 4), 2, 2)
    assert sorted(inner) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(("callers", "shares"), [(2, [4, 4]), (3, [2, 3, 3]), (8, [1] * 8)])
def test_calls_in_flight_divide_the_cores(many_cores, callers, shares):
    arrive = ctypes.CFUNCTYPE(INT, INT)(pool.symbols()["pool.arrive"])
    leave = ctypes.CFUNCTYPE(None, INT)(pool.symbols()["pool.leave"])
    arrived, all_at_work = (threading.Barrier(n, timeout=30) for n in (callers, 8))

    def call(_):
        lane, threads = arrive(8), {}
        arrived.wait()

        def task(begin, end, worker):
            if worker not in threads:
                threads[worker] = threading.get_ident()
                all_at_work.wait()

        region(task, 800, 8)
        leave(lane)
        return threads

    with ThreadPoolExecutor(callers) as clients:
        teams = list(clients.map(call, range(callers)))
    assert sorted(map(len, teams)) == shares
    assert len({thread for team in teams for thread in team.values()}) == 8


def test_calls_beyond_the_cores_wait_in_turn_but_not_for_ever(many_cores):
    symbols = pool.symbols()
    arrive = ctypes.CFUNCTYPE(INT, INT)(symbols["pool.arrive"])
    queue = ctypes.CFUNCTYPE(None, INT, INT)(symbols["pool.queue"])
    leave = ctypes.CFUNCTYPE(None, INT)(symbols["pool.leave"])

    def call(patience):
        queue(lane := arrive(1), patience)
        return lane

    running = [arrive(1) for _ in range(8)]
    leave(call(10**6))  # Nothing ends, so it goes ahead.
    with ThreadPoolExecutor(2) as clients:
        waiting = []
        for _ in range(2):
            waiting.append(clients.submit(call, 60 * 10**9))
            time.sleep(0.1)
        for n, each in enumerate(waiting):
            assert not any(x.done() for x in waiting[n:])
            leave(running.pop(0))
            running.append(each.result(30))
    for lane in running:
        leave(lane)


def test_eight_callers_with_different_thread_counts_lose_nothing(many_cores):
    def hammer(threads):
        count = native(elementwise("run", 257, 1, COUNT, threads), "", "n", (257,))
        totals = np.zeros(257, "float32")
        for _ in range(3000):
            count(out=totals)
        return set(totals.tolist())

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(hammer, range(1, 9))) == [{3000}] * 8


def test_idle_workers_sleep(many_cores):
    region(lambda *chunk: None, 100, 4)
    assert len(workers()) >= 3
    for _ in range(1000):
        states = {(task / "stat").read_text().split()[2] for task in workers()}
        if states == {"S"}:
            break
        time.sleep(0.01)
    assert states == {"S"}


@pytest.mark.parametrize(("theirs", "ours"), [(1, 4), (2, 4), (5, 2)])
def test_pytorchs_team_is_used_as_it_is(many_cores, theirs, ours):
    torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
    pool.share_threads_with(torch._C.__file__)
    before, chunks, seen = torch.get_num_threads(), [], set()
    torch.set_num_threads(theirs)
    try:
        for _ in range(8):
            torch.ones(1 << 18).exp()
            seen.add(frozenset(os.listdir("/proc/self/task")))
            region(lambda *chunk: chunks.append(chunk), 100, ours)
    finally:
        torch.set_num_threads(before)
    assert sum(end - begin for begin, end, _ in chunks) == 800
    assert max(worker for _, _, worker in chunks) < min(theirs, ours)
    assert max(map(len, seen)) == len(frozenset().union(*seen))  # No thread was replaced.


def run_script(body):
    start = f"""
import os, threading, numpy as np
from tests.tuner.runtime.programs import elementwise, native
def counter(): return native(elementwise("run", 999, 1, {COUNT!r}, 4), "", "n", (999,))
def right(count): return (count(out=np.zeros(999, "float32")) == 1).all()
def workers():
    tasks = os.listdir("/proc/self/task")
    return [int(t) for t in tasks if open(f"/proc/self/task/{{t}}/comm").read() == "tunebook\\n"]
"""
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, "-c", start + body], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_fork_and_exit_while_another_thread_runs_kernels():
    run_script("""
count = counter()
assert right(count)
def forever():
    while True: right(count)
threading.Thread(target=forever, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        threads = min(4, len(os.sched_getaffinity(0)))
        os._exit(0 if right(count) and right(counter()) and len(workers()) == threads - 1 else 1)
    assert os.waitpid(child, 0)[1] == 0
""")


def test_workers_keep_to_the_processs_cores():
    run_script("""
cores = os.sched_getaffinity(0)
os.sched_setaffinity(0, {min(cores)})
assert right(counter()) and not workers()
os.sched_setaffinity(0, cores)
assert right(counter()) and len(workers()) == min(4, len(cores)) - 1
os.sched_setaffinity(0, {max(cores)})
assert right(counter()) and all(os.sched_getaffinity(w) == {max(cores)} for w in workers())
""")


def test_results_are_right_on_64_threads():
    run_script("""
import tuner
from registry.target import host
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
os.sched_getaffinity, host.within_quota = lambda pid: set(range(64)), int
for spec in ("softmax(dense(f32[300,200], const.f32[700,200]))", "sum(f32[700,900])",
             "attention(f32[1,1,1,32], f32[1,1,4000,32], f32[1,1,4000,32])"):
    kernel = tuner.compile(spec, "cpu -threads=64")
    arrays = sample_inputs(kernel.workload)
    expected = evaluate(kernel.workload, arrays)
    assert not any(mismatch(kernel(*arrays), expected) for _ in range(20)), spec
assert len(workers()) == 63
""")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_pool_that_fills_the_machine_keeps_each_worker_on_one_node():
    run_script("""
from registry.target import host
first, second = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {first, second})
host.nodes_of_cores = lambda cpus: [frozenset({first}), frozenset({second})]
assert right(counter()) and [os.sched_getaffinity(w) for w in workers()] == [{second}]
""")


def test_a_quota_bounds_code_that_was_made_for_more_threads():
    run_script("""
from registry.target import host
host.within_quota = lambda threads: 1
assert right(counter()) and not workers()
""")

"""Independent `tune` calls, each with its own connection to one PostgreSQL registry."""

import subprocess
import sys

import pytest

from registry import Registry, Workload
from tests.registry.store import postgres
from tests.registry.store.support import ROOT
from tests.tuner.search.fake import DENSE, Machine, cost


@pytest.fixture
def url():
    return postgres.server().new_database()


def test_a_run_takes_in_what_another_stores_meanwhile(url):
    first, second = Machine(), Machine()

    def let_the_second_run(update):
        if not second.trials:
            with Registry(url) as theirs:
                second.tune([DENSE], theirs, trials=17, seed=1)

    with Registry(url) as db:
        (result,) = first.tune([DENSE], db, trials=25, seed=1, progress=let_the_second_run)
    assert (result.trials, len(first.trials), len(second.trials)) == (25, 9, 16)
    assert not set(first.programs) & set(second.programs)
    assert cost(result.best.schedule) == pytest.approx(min(map(cost, first.trials + second.trials)))


def test_a_run_starts_from_the_best_of_another_that_is_still_going(url):
    sibling = DENSE.replace("127", "126")
    first, second, borrowed = Machine(), Machine(), []

    def let_the_second_run(update):
        if not second.trials:
            with Registry(url) as theirs:
                borrowed.append(second.tune([sibling], theirs, trials=24, seed=1)[0].best.schedule)

    with Registry(url) as db:
        first.tune(["relu(f32[64])", DENSE], db, trials=9, seed=2, progress=let_the_second_run)
    assert borrowed[0].trace != second.trials[0].trace
    assert borrowed[0].trace in [schedule.trace for schedule in first.trials]


@pytest.mark.slow
def test_two_commands_share_one_budget(url):
    spec, trials = "dense(f32[8,32], const.f32[32,32])", 20
    command = [sys.executable, "-c", "from tuner.cli import main; exit(main())", "tune", spec, "-q"]
    command += ["--db", url, f"--trials={trials}", "--target=cpu -threads=1"]
    with Registry(url) as db:
        both = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) for _ in range(2)]
        assert [process.wait() for process in both] == [0, 0]
        stored = len(db.history(Workload.parse(spec), "cpu -threads=1"))
    assert trials <= stored < 2 * trials

"""Users' kernels rank by the same rule as schedules: luck and a busy machine decide nothing."""

import pytest

import tuner
from registry import Registry, dispatch
from tuner.custom.harness import Harness
from tuner.measure.timing import Timing

SECONDS = {0: 4e-3, 1: 2e-3} | dict.fromkeys(range(2, 9), 3e-3)


def cost(config):
    return SECONDS[config["n"]]


@pytest.fixture
def tune(monkeypatch):
    """Trials of configurations from 2 on seem `luck` times as long as they are."""
    db, kernel = Registry(":memory:"), tuner.tunable({"n": list(SECONDS)})(lambda x, *, n: x)

    def tune(luck, race=None):
        def challenge(self, config, rival):
            seconds = cost(config) * (luck if config["n"] > 1 else 1)
            return Timing(seconds, rival and seconds / cost(rival))

        def quiet(self, configs):
            return [Timing(cost(x), cost(x) / cost(configs[0])) for x in configs]

        monkeypatch.setattr(Harness, "challenge", challenge)
        monkeypatch.setattr(Harness, "race", race or quiet)
        result = kernel.tune(db, 1.0, trials=len(SECONDS), seed=0)
        with dispatch(db):
            assert kernel.resolve(1.0).config == result.config
        return result

    with db:
        yield tune


@pytest.mark.parametrize("luck", [0.01, 0.65])
def test_a_lucky_trial_neither_wins_nor_lends_the_winner_its_score(tune, luck):
    result = tune(luck)
    assert result.config == {"n": 1}
    assert (result.best.score, result.speedup) == pytest.approx((2e-3, 2))


def test_a_lucky_trial_does_not_win_a_disturbed_race(tune):
    result = tune(0.01, lambda self, configs: [Timing(1, 1, disturbed=True)] * len(configs))
    assert result.config == {"n": 0}


def test_a_run_that_was_killed_before_its_final_has_it_on_resuming(tune, monkeypatch):
    def die(self, configs):
        raise KeyboardInterrupt

    monkeypatch.setattr("tuner.measure.scores.CLEAR_WIN", 0)  # The final is the only race.
    with pytest.raises(KeyboardInterrupt):
        tune(0.01, die)
    result = tune(0.01)
    assert result.new_trials == 0
    assert result.best.score == pytest.approx(cost(result.config))

"""The example of a manual schedule runs, and its function is what schedules the kernels."""

from examples import manual_schedule
from registry import dispatch, resolve


def test_the_example_runs(capsys):
    manual_schedule.main()
    printed = capsys.readouterr().out
    assert "manual: scheduled by the function by_hand" in printed
    assert "manual, pinned, never measured" in printed


def test_bias_and_relu_join_the_write_back_and_other_types_are_declined():
    with dispatch(manual_schedule.by_hand):
        fused = resolve(manual_schedule.FUSED)
        wide = resolve(manual_schedule.DENSE.replace("f32", "f64"))
    (stage,) = (stage for stage in fused.schedule.stages if not stage.inlined)
    assert [loop.extent for loop in stage.loops] == [48, 22, 768, 6, 64]
    assert (fused.kind, wide.kind) == ("manual", "default")

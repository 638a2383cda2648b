"""Attention in one pass gives what its stages give, however they are written."""

import math
import random

import numpy as np
import pytest

import tuner
from registry import Schedule, ScheduleError, Target, Workload, ops, te
from registry.analysis.estimate import estimate
from registry.rules import complete, default_schedule
from registry.schedule.rewrites.one_pass import KEYS, QUERIES
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import probe_inputs

MASKS = ("none", "causal", "future", "added causal", "keys", "pairs", "boolean", "capped")
SOFTMAXES = ("plain", "divided", "safe", "no nan")


def softmax(scores, kind):
    if kind in ("plain", "no nan"):
        p = ops.softmax(scores)
        guarded = te.compute(p.shape, lambda *at: te.where(p[at] != p[at], 0, p[at]))
        return p if kind == "plain" else guarded
    top = ops.max(scores, -1)
    if kind == "safe":
        top = te.compute(top.shape, lambda *at, m=top: te.where(m[at] == -math.inf, 0, m[at]))
    powers = te.compute(scores.shape, lambda *at: te.exp(scores[at] - top[at[:-1]]))
    total = ops.sum(powers, -1)

    def weight(*at):
        t = total[at[:-1]]
        return powers[at] * te.where(t == 0, 0, 1 / t) if kind == "safe" else powers[at] / t

    return te.compute(scores.shape, weight)


def attention(
    b, h, n, t, d=16, e=16, group=1, mask="none", kind="plain", dtype="float32", turned=False
):
    q = te.placeholder((b, h, n, d), dtype, name="q")
    k = te.placeholder((b, h // group, t, d), dtype, name="k")
    v = te.placeholder((b, t, h // group, e), dtype, name="v")
    m = te.placeholder((b, n, t), "bool" if mask == "boolean" else dtype, name="m")
    pad = te.placeholder((b, t), dtype, name="pad")
    r, j = te.reduce_axis(d), te.reduce_axis(t)
    scaled = te.compute(k.shape, lambda *at: k[at] * 0.25)
    if turned:  # The keys lie along the last axis.
        k = te.placeholder((b, h // group, d, t), dtype, name="k")
        scaled = te.compute(scaled.shape, lambda a, c, x, y: k[a, c, y, x])
    s = te.compute(
        (b, h, n, t), lambda a, c, i, x: te.sum(q[a, c, i, r] * scaled[a, c // group, x, r], r)
    )
    hidden = te.cast(-math.inf, dtype)
    triangle = te.compute((n, t), lambda i, x: te.where(x <= i + (t - n), 0, hidden))

    def score(a, c, i, x):
        own = s[a, c, i, x]
        return {
            "none": own,
            "causal": te.where(x <= i, own, hidden),
            "future": te.where(x > i + 3, hidden, own + m[a, i, x]),
            "added causal": own + triangle[i, x],
            "keys": own + pad[a, x],
            "pairs": own * 2 + m[a, i, x],
            "boolean": te.where(m[a, i, x] != 0, own, hidden),
            "capped": te.tanh(own) * 3,
        }[mask]

    p = softmax(te.compute(s.shape, score), kind)
    o = te.compute(
        (b, h, n, e), lambda a, c, i, x: te.sum(p[a, c, i, j] * v[a, j, c // group, x], j), name="o"
    )
    return Workload(
        [q, k, v, m, pad], [te.compute((b, n, h, e), lambda a, i, c, x: o[a, c, i, x] + 1)]
    )


def data(workload, seed):
    """Masks hide single scores, whole blocks of keys and whole rows."""
    rng = np.random.default_rng(seed)
    q, k, v, m, pad = (rng.standard_normal(x.shape) for x in workload.inputs)
    hidden = rng.random(m.shape) < 0.3
    hidden[:, :, 10:50] |= seed % 2 == 0
    hidden[:, 1:2] = True
    m = ~hidden if workload.inputs[3].dtype == "bool" else np.where(hidden, -np.inf, m)
    pad[:, seed % 3 * 20 :][:, :40] = -3e38
    return [a.astype(x.dtype) for a, x in zip((3 * q, k, v, m, pad), workload.inputs, strict=True)]


def rewritten(workload, target="cpu", **params):
    schedule = Schedule(workload, target)
    schedule.stage("o").rewrite("one_pass", **params)
    return complete(schedule)


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.sampled
def test_every_form_is_right_and_stays_inside_its_buffers(seed):
    rng = random.Random(seed)
    group = rng.choice((1, 2, 3))
    sizes = {
        "b": rng.choice((1, 2)),
        "n": rng.choice((1, 5, 16, 37)),
        "t": rng.choice((2, 7, 64, 101)),
    }
    dynamic = {name: size for name, size in sizes.items() if seed % 3 == 0}
    b, n, t = (te.dim(name) if dynamic else size for name, size in sizes.items())
    dtype = "float64" if seed % 7 == 0 else "float32"
    depths = rng.choice((1, 8, 19)), rng.choice((2, 16, 21))
    workload = attention(
        b,
        2 * group,
        n,
        t,
        *depths,
        group,
        MASKS[seed % 8],
        rng.choice(SOFTMAXES),
        dtype,
        seed % 11 < 3,
    )
    heads = int(group > 1 and rng.random() < 0.5)
    params = {"queries": rng.choice(QUERIES[:-2]), "keys": rng.choice(KEYS[:3]), "heads": heads}
    params["parts"] = rng.choice((1, 2, 3, 8)) if seed % 5 > 2 else 0
    schedule = rewritten(workload, rng.choice(TARGETS), dense=seed // 3 % 2, **params)
    assert not any(s.definition.tensor.reducer for s in schedule.stages if not s.inlined)
    bound = workload.bind(**dynamic)
    inputs = data(bound, seed)
    with np.errstate(all="ignore"):
        expected = evaluate(bound, inputs)
    assert mismatch(run_guarded(schedule, inputs, rng, dynamic), expected) is None, str(schedule)


def test_it_is_the_default_and_its_scratch_does_not_grow_with_the_square():
    schedule = default_schedule(attention(1, 12, 4096, 4096, 64, 64), "cpu -threads=2")
    assert "in one pass" in str(schedule)
    assert schedule.is_strict
    run = tuner.compile(schedule.workload, schedule=schedule).modules[0].code.program.run
    keys_and_values = 2 * 12 * 4096 * 64 * 4
    assert run.workspace_bytes < keys_and_values + (1 << 20)


def test_keys_are_copied_for_many_queries_if_their_rows_crowd_the_cache():
    def is_copied(heads, queries):
        return "o_values" in str(default_schedule(attention(1, heads, queries, 500, 64, 64)))

    assert is_copied(8, 500)
    assert not is_copied(8, 100) and not is_copied(5, 500) and not is_copied(1, 500)


def test_one_query_shares_keys_among_heads_and_deals_them_to_the_threads():
    def params(heads, group):
        trace = default_schedule(attention(1, heads, 1, 500, 64, 64, group), "cpu -threads=2").trace
        (own,) = (step["params"] for step in trace if step["op"] == "rewrite")
        return own["heads"], own["queries"], own["parts"]

    assert (params(9, 3), params(8, 1)) == ((1, 3, 2), (0, 1, 1))


@pytest.mark.parametrize("mask", ["causal", "added causal", "keys"])
def test_hidden_blocks_are_skipped(mask):
    """Their values are never read, so a NaN there does not show."""
    workload = attention(1, 1, 128, 128, mask=mask)
    q, k, v, m, pad = data(workload, 0)
    pad[:, :64], pad[:, 64:], v[:, 100:] = 0, -3e38, np.nan
    result = tuner.compile(workload, schedule=rewritten(workload, keys=16))(q, k, v, m, pad)
    assert np.isfinite(result[:, :64]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_visible_score_that_is_not_finite_spoils_its_row_alone(value):
    workload = attention(1, 1, 20, 33, mask="pairs")
    q, k, v, m, pad = data(workload, 1)
    m[...], m[0, :, 16:], m[0, 3, 32] = 0, -1e4, value
    result = tuner.compile(workload, schedule=rewritten(workload, keys=16))(q, k, v, m, pad)
    assert np.isnan(result).all(axis=(0, 2, 3)).tolist() == [row == 3 for row in range(20)]


def test_the_estimate_counts_the_lanes_that_few_queries_waste():
    few, many = (estimate(rewritten(attention(1, 8, n, 512), queries=16)) / n for n in (17, 64))
    assert few > 1.3 * many


def test_what_cannot_be_rewritten_or_changed_afterwards_is_refused():
    workload = attention(1, 2, 8, 8)
    with pytest.raises(ScheduleError, match="softmax of a product"):
        Schedule("matmul(softmax(f32[8,8]), f32[8,8])").anchor.rewrite("one_pass")
    with pytest.raises(ScheduleError, match="for CPUs"):
        Schedule(workload, Target.parse("cuda -arch=sm_80")).stage("o").rewrite("one_pass", parts=2)
    stage = Schedule(workload).stage("o")
    stage.rewrite("one_pass")
    with pytest.raises(ScheduleError, match="Use split, fuse, reorder, parallel"):
        stage.vectorize(stage.loops[-1])


def rounded_attention(n, t, d, e, causal):
    q, k, v = (te.placeholder(shape, "bfloat16") for shape in ((2, n, d), (2, t, d), (t, 2, e)))
    r, j = te.reduce_axis(d), te.reduce_axis(t)
    s = te.compute((2, n, t), lambda h, i, x: te.sum(q[h, i, r] * k[h, x, r], r))
    p = ops.softmax(
        te.compute(
            s.shape, lambda h, i, x: te.where((x <= i) | (not causal), s[h, i, x], -math.inf)
        )
    )
    half = te.compute(p.shape, lambda *at: te.cast(p[at], "bfloat16"))
    o = te.compute((2, n, e), lambda h, i, x: te.sum(half[h, i, j] * v[j, h, x], j), name="o")
    return Workload([q, k, v], [o])


@pytest.mark.parametrize("seed", range(12))
def test_weights_that_are_rounded_to_bfloat16_stay_within_that_rounding(seed):
    """The host pairs the keys if it has the instruction, so their count is often odd."""
    rng = random.Random(seed)
    sizes = {"n": rng.choice((5, 37)), "t": rng.choice((3, 7, 64, 101))}
    dynamic = sizes if seed % 3 == 0 else {}
    n, t = (te.dim(name) if dynamic else size for name, size in sizes.items())
    workload = rounded_attention(n, t, rng.choice((2, 19, 40)), rng.choice((3, 32)), seed % 2 == 1)
    schedule = rewritten(workload, queries=rng.choice(QUERIES[5:]), keys=rng.choice(KEYS[:3]))
    bound = workload.bind(**dynamic)
    inputs = probe_inputs(bound, "realistic", seed)
    actual = run_guarded(schedule, inputs, rng, dynamic)
    assert mismatch(actual, evaluate(bound, inputs), schedule.tolerance) is None
    assert schedule.is_strict and schedule.tolerance < 0.02


@pytest.mark.parametrize(("cpu", "paired"), [("znver4", True), ("skylake-avx512", False)])
def test_attention_in_bfloat16_uses_the_dot_product_where_there_is_one(cpu, paired):
    schedule = default_schedule(rounded_attention(64, 64, 32, 32, False), f"cpu -mcpu={cpu}")
    assert "in one pass" in str(schedule)
    assert ("dpbf16ps" in generate(schedule, (), {}).source) == paired


@pytest.mark.parametrize("rest", ["", "causal=True", "f32[64,64]", "bool[64,64], causal=True"])
def test_the_attention_of_specs_is_rewritten(rest):
    workload = Workload.parse(f"attention(f32[4,64,16], f32[2,64,16], f32[2,64,16], {rest})")
    trace = default_schedule(workload, "cpu -threads=2").trace
    assert "one_pass" in [step.get("name") for step in trace]

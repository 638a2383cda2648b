"""A small registry with one of everything that the report shows."""

from registry import Workload
from registry.store import Trial
from registry.store.model_plan import LayerShare, ModelPlan
from registry.workload.model_key import ModelKey
from tests.registry.store.support import AVX2, AVX512, dense, tiled
from tuner.report.survey import survey

SCRIPT = "<script>window.hit=1</script><img src=x onerror=window.hit=1>"
CAUSE = "</script><!--<script> $data `x` \u2028 µ 形"
BERT = ModelKey("bert", "ab", "cd")


def search(db, workload, times, target=AVX2, compiler="1"):
    """Store trials as the tuner would: the default first. A text stands for a failure."""
    trials = [
        Trial(schedule, status="timeout", error=time)
        if isinstance(time, str)
        else Trial(schedule, time)
        for factor, time in enumerate(times, 1)
        for schedule in [tiled(factor, workload, target)]
    ]
    return db.commit_trials(db.start_run(target, compiler=compiler), trials)


def fill(db):
    search(db, dense(64, "ffn"), [4e-3, 8e-3, "no answer in 2.5 s", 2e-3, 1e-3])
    search(db, dense(64, "ffn"), [3e-4, 2e-4], AVX512)
    search(db, dense(8, SCRIPT), [2e-5, CAUSE, 1e-5])
    search(db, dense(9, "stuck"), ["no answer in 10 s", "no answer in 11 s"])
    search(db, Workload.parse("softmax(f32[16,128])", "softmax"), [5e-6, 6e-6])


def plan(db, precision, error, seconds, key=BERT, target=AVX2, **options):
    """Store a plan of a model that took 16 ms. Its two equal layers take 3/8 of `seconds` each."""
    layers = (
        LayerShare(SCRIPT, 1 / 4 * (seconds or 0), "float32", "no hash"),
        *(LayerShare(f"up.{n}", 3 / 8 * (seconds or 0), precision, dense().hash) for n in (0, 1)),
    )
    precisions = {layer.name: layer.precision for layer in layers}
    made = ModelPlan(precisions, {}, error, None, {"n": 64}, 16e-3, layers if seconds else ())
    return db.plans.commit(key, target, made, seconds, **options)


def fill_plans(db):
    """Three plans make the frontier, and a fourth is beaten."""
    facts = ("float32", 0, 12e-3), ("int16", 0.00423, 8e-3), ("int8", 0.03, 4e-3)
    return [plan(db, *each) for each in (*facts, ("bfloat16", 0.02, 9e-3))]


def copies(db, number):
    """The page's data with copies of one real row, since storing many would take too long."""
    search(db, dense(), [4e-3, "hung", 1e-3])
    data, numbers = survey(db, {}), range(number)
    data["rows"] = [
        data["rows"][0] | {"name": f"layer {n}", "hash": f"{n:032x}", "speedup": 1 + n}
        for n in numbers
    ]
    data["families"][0]["strips"][0]["points"] = [[n + 1, n] for n in numbers]
    data["causes"][0]["hits"] = [data["causes"][0]["hits"][0] | {"row": n} for n in numbers]
    return data

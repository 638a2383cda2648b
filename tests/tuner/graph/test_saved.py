"""Saved models: what loading needs, and what it makes of other machines, releases and damage."""

import gc
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import tuner
from registry import Registry, Target, dispatch
from registry.errors import ArgumentError, ModelError
from registry.target import host
from tests.tuner.graph.decoders import by_hand, decoder, parsed, tokens
from tests.tuner.graph.test_sessions import assert_follows
from tuner.backends.cpu.backend import CpuBackend
from tuner.build.loading import RebuildWarning
from tuner.runtime import jit
from tuner.serving import archive, image

RELEASED = Path(__file__).with_name("released")
INPUTS = tokens(2, [3])[0] | {
    f"past_key_values.{x}": np.ones((2, 2, 4, 16), "f") for x in ("key", "value")
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("saved") / "decoder.tunebook", tuner.load_onnx(decoder())
    with Registry(":memory:") as db, dispatch(db):
        tuner.tune(model.tasks[-1], db, dims={"b": 2, "n": 3}, trials=6, seed=0)
        run = tuner.compile(model)
    run.save(path)
    return path, run


def described(run):
    return [(x.name, x.resolution.schedule.trace) for x in run.profile(INPUTS, runs=1)]


def assert_same(run, original):
    got = run(INPUTS)
    for name, expected in original(INPUTS).items():
        np.testing.assert_array_equal(got[name], expected)


def test_a_loaded_model_is_the_one_that_was_saved(saved, tmp_path):
    path, original = saved
    run = tuner.load(path)
    assert_same(run, original)
    assert (repr(run), described(run)) == (repr(original), described(original))
    assert [x.workload for x in run.model.tasks] == [x.workload for x in original.model.tasks]
    assert_follows(run.session(), by_hand(decoder()), tokens(1, [5, 1, 200, 1]))
    run.save(tmp_path / "again")
    assert_same(tuner.load(tmp_path / "again"), original)
    assert_same(tuner.compile(run.model), tuner.compile(original.model))


def test_loading_takes_no_onnx_registry_or_compiler_and_shares_the_weights(saved):
    script = """if True:
        import sys, numpy as np
        sys.modules.update(onnx=None, sqlalchemy=None)
        import tuner
        run = tuner.load(sys.argv[1])
        cache = {f"past_key_values.{x}": np.ones((1, 2, 4, 16), "f") for x in ("key", "value")}
        run({"ids": np.array([[1]]), **cache})
        print([*{"tuner.lower", "registry.schedule", "registry.workload.te"} & {*sys.modules}])
        print(run.session()({"ids": np.array([[1, 2]])})["logits"].shape)
        print({line.split()[1] for line in open("/proc/self/maps") if sys.argv[1] in line})
        print(any(array.flags.writeable for array in run._executor.held.values()))
    """
    lines = subprocess.check_output([sys.executable, "-c", script, saved[0]], text=True)
    assert lines.splitlines() == ["[]", "(1, 2, 50)", "{'r--s'}", "False"]


def test_saving_over_a_loaded_file_does_not_disturb_its_users(saved, tmp_path):
    saved[1].save(path := tmp_path / "model")
    run = tuner.load(path)
    tuner.compile(tuner.load_onnx(parsed("net (float[2] x) => (y) { y = Relu(x) }"))).save(path)
    assert_same(run, saved[1])
    assert tuner.load(path)({"x": np.float32([-1, 2])})["y"].tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore::tuner.build.loading.RebuildWarning")
@pytest.mark.parametrize("rebuilt", [False, True])
def test_writing_over_a_loaded_file_changes_no_answer(saved, tmp_path, monkeypatch, rebuilt):
    (path := tmp_path / "model").write_bytes(data := saved[0].read_bytes())
    monkeypatch.setattr(image, "VERSION", image.VERSION + rebuilt)
    run = tuner.load(path)
    for content in (bytes(len(data)), b""):
        path.write_bytes(content)
        assert_same(run, saved[1])
        with pytest.raises(ModelError, match="has changed since it was loaded"):
            run.save(tmp_path / "again")
    assert_follows(run.session(), by_hand(decoder()), tokens(1, [5, 1]))
    assert described(run) == described(saved[1])


def test_processes_share_one_copy_which_ends_with_its_last_user(saved, tmp_path):
    def copies():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if str(path) in line}

    (path := tmp_path / "model").write_bytes(saved[0].read_bytes())
    script = """if True:
        import sys, tuner
        run = tuner.load(sys.argv[1])
        print(*{line.split()[4] for line in open("/proc/self/maps") if sys.argv[1] in line})
    """
    run = tuner.load(path)
    assert (
        copies()
        == {*subprocess.check_output([sys.executable, "-c", script, path], text=True).split()}
        != set()
    )
    del run
    gc.collect()
    assert not copies()
    assert not any(str(path) in os.path.realpath(x) for x in Path("/proc/self/fd").iterdir())


def first_call(path, preparation, **options):
    script = f"""if True:
        import ctypes, numpy, pwd, sys
        import registry, tuner
        {preparation}
        try:
            print(tuner.load(sys.argv[1]).session()(dict(ids=numpy.array([[1]])))["logits"].shape)
        except registry.TunebookError as error:
            print(error)
    """
    return subprocess.check_output([sys.executable, "-c", script, path], text=True, **options)


def test_it_loads_without_a_home(saved, tmp_path):
    homes = "HOME", "XDG_CACHE_HOME", "TUNEBOOK_CACHE_DIR"
    variables = {name: x for name, x in os.environ.items() if name not in homes}
    said = first_call(saved[0], "pwd.getpwuid = {}.__getitem__", env=variables, cwd=tmp_path)
    assert said == "(1, 1, 50)\n" and not list(tmp_path.iterdir())


def test_a_ban_on_executable_memory_is_named(saved):
    ban = "ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0)))"  # PR_SET_MDWE
    if not (said := first_call(saved[0], f"{ban} and sys.exit()")):
        pytest.skip("this machine's kernel cannot ban it")
    assert "may not make memory executable" in said


@pytest.mark.parametrize("name", ["x86-64-v3", "haswell", "znver2"])
def test_a_file_for_another_cpu_needs_its_level_and_nothing_of_the_builders(name, monkeypatch):
    if Target.host().machine != "x86_64" or (target := Target.parse(f"cpu -mcpu={name}")).is_host:
        pytest.skip("this machine is that CPU, or no x86")
    has = host.features() | {"sse4a": True, "gfni": True}
    monkeypatch.setattr(host, "features", lambda: has)
    needs = jit.features_used(target)
    assert {"avx2", "bmi2", "fma", "movbe"} < set(needs) and not {"sse4a", "gfni", "adx"} & set(
        needs
    )
    # With AMD's SSE4a, which its name implies, this would be one `movntsd`.
    source = "define void @f(ptr %p, double %x) {\nstore double %x, ptr %p, !nontemporal !0\n"
    assert "movntsd" not in jit.assembly(source + "ret void\n}\n!0 = !{i32 1}", target)


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(CpuBackend, "compiler", "0"), (image, "VERSION", 0)]
)
def test_another_release_rebuilds_it_from_its_traces(saved, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.warns(RebuildWarning, match="another release"), dispatch(on_miss="error"):
        run = tuner.load(saved[0])
    assert_same(run, saved[1])
    assert described(run) == described(saved[1])


@pytest.mark.parametrize("target", ["cpu", "cpu -mcpu=neoverse-n1", "cpu -mcpu=sapphirerapids"])
def test_a_cpu_that_lacks_an_instruction_rebuilds_it(saved, tmp_path, target):
    """The machine code is made unusable, as it would be there."""
    source, path = archive.Archive(saved[0]), tmp_path / "foreign"
    made_for = source.json("made for") | {"target": str(Target.parse(target)), "needs": ["future"]}
    blocks = {name: b"" if "code" in name else source.block(name) for name in source._index}
    archive.write(path, (blocks | {"made for": archive.json.dumps(made_for).encode()}).items())
    with pytest.warns(RebuildWarning, match="this machine lacks (future|the .* architecture)"):
        run = tuner.load(path)
    assert_follows(run.session(), by_hand(decoder()), tokens(1, [5, 1]))


def test_it_records_every_instruction_set_that_its_code_may_use(saved):
    needs, here = archive.Archive(saved[0]).json("made for")["needs"], host.features()
    usable = ("avx2", "fma", "bmi2", "avx512f", "avx512vl", "avx512vnni", "dotprod")
    assert (
        {name for name in usable if here.get(name)}
        <= set(needs)
        <= {*filter(here.get, here), "neon"}
    )


def test_every_altered_byte_is_noticed(saved, tmp_path, long):
    data, path, rng = saved[0].read_bytes(), tmp_path / "altered", random.Random(0)
    starts = [start for start, *_ in archive.Archive(saved[0])._index.values()]
    places = [
        *range(0, 48, 3),
        len(data) - 1,
        *(starts if long else [*starts[:2], *starts[-2:]]),
        *rng.sample(range(len(data)), 10 if long else 2),
    ]
    outcomes = set()
    for place in places:
        path.unlink(missing_ok=True)
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                assert_same(tuner.load(path), saved[1])
                outcomes.add(caught[0].category)
            except ModelError as error:
                assert "damaged" in str(error) or "not a saved model" in str(error)
                outcomes.add(ModelError)
    assert outcomes == {ModelError, RebuildWarning}


def test_files_that_are_no_whole_saved_model_are_refused(saved, tmp_path, monkeypatch):
    data = saved[0].read_bytes()
    monkeypatch.setattr(archive, "FORMAT", 99)
    saved[1].save(tmp_path / "newer")
    monkeypatch.undo()
    for n, (content, words) in enumerate(
        [
            *((data[:size], "cut short") for size in (3, 30, 100, len(data) // 2, len(data) - 1)),
            (data + b"\n", "bytes added"),
            (b"", "not a saved model"),
            (decoder().SerializeToString(), "`load_onnx` reads ONNX files"),
            (data.replace(b"\r\n", b"\n"), "not a saved model"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            ((tmp_path / "newer").read_bytes(), "has format 99.*Upgrade"),
        ]
    ):
        (path := tmp_path / str(n)).write_bytes(content)
        with pytest.raises(ModelError, match=words):
            tuner.load(path)
    for path, words in [(tmp_path / "none", "no such file"), (tmp_path, "not a file")]:
        with pytest.raises(ModelError, match=words):
            tuner.load(path)
    with pytest.raises(ArgumentError, match="by its path"):
        tuner.load(data)
    with pytest.raises(ModelError, match="cannot write"):
        saved[1].save(tmp_path)


@pytest.mark.filterwarnings("ignore::tuner.build.loading.RebuildWarning")
@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.tunebook")), ids=lambda path: path.name)
def test_files_of_released_formats_run(path, rebuilt, monkeypatch):
    """Each is `decoder()` for 'cpu -mcpu=x86-64 -threads=2'. Never replace one: if it fails
    unless rebuilt, raise `image.VERSION`, and add another."""
    if rebuilt:
        monkeypatch.setattr(image, "VERSION", 0)
    assert_follows(tuner.load(path).session(), by_hand(decoder()), tokens(1, [150, 1, 1]))


def test_layers_that_use_one_weight_share_its_packed_copy():
    text = """net (float[n, 256] x) => (y) {
        a = MatMul(x, w)\n b = Relu(a)\n c = MatMul(b, w)\n d = Tanh(c)
        t = Transpose(w)\n e = MatMul(d, t)\n u = Transpose(w)\n f = MatMul(e, u)
        g = Gemm<transB = 1>(f, w)\n y = Gemm<transB = 1>(g, w)
    }"""
    w = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
    run = tuner.compile(tuner.load_onnx(parsed(text, w=w), {"n": 24}))
    assert sum(x.nbytes for x in run._executor.held.values()) <= 2.2 * w.nbytes
    x = np.ones((24, 256), np.float32)
    expected = np.tanh(np.maximum(x @ w, 0) @ w) @ w.T @ w.T @ w.T @ w.T
    np.testing.assert_allclose(run({"x": x})["y"], expected, atol=1e-4)

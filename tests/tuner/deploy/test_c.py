"""`--format c`: the library gives Python's very bits, and says what is wrong."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import numpy as np
import pytest

import tuner
from registry import Target
from registry.errors import ArgumentError, TargetError
from tests.tuner.deploy.library import CError, Library, Results, tensors
from tests.tuner.frontends.onnx import networks
from tests.tuner.graph import decoders
from tests.tuner.graph.test_phases import assert_follows
from tuner.backends.cpu.c import linking
from tuner.cli import main

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")


def exported(source, folder, target="cpu"):
    (run := tuner.compile(tuner.load_onnx(source), target)).save(folder, format="c")
    return run


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return exported(networks.encoder(folder / "encoder.onnx"), folder), folder


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def example(folder, calls, *options, compiler="cc", through=()):
    """The outputs of the example program, built as its comment says."""
    build = [compiler, "-Wall", "-Werror", "example.c", "-o", "example", "-L.", "-lmodel"]
    subprocess.run([*build, "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True)
    work, files = folder / "work", []
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    for n, array in enumerate(x for inputs in calls for x in inputs.values()):
        np.save(path := folder / f"{n}.npy", array)
        files.append(path)
    command = [*through, folder / "example", *options, *files]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=120)
    return done.stderr if done.returncode else {x.stem: np.load(x) for x in work.iterdir()}


def test_many_threads_get_pythons_bits_at_changing_shapes(encoder):
    run, folder = encoder
    library, stream = Library(folder), [networks.sentence(1 + n % 3, 1 + n) for n in range(20)]
    with ThreadPoolExecutor(6) as clients:
        for inputs, got in zip(stream, clients.map(library, stream), strict=True):
            assert_same(got, run(inputs))


def test_the_example_runs_on_libc_and_libm_alone(encoder):
    run, folder = encoder
    inputs = {name: np.asfortranarray(x) for name, x in networks.sentence(2, 9).items()}
    assert_same(dict(sorted(example(folder, [inputs]).items())), dict(sorted(run(inputs).items())))
    assert "give a .npy file for the input" in example(folder, [])
    names = re.findall(rb"\0(lib\w+|ld-linux[\w-]*)\.so", (folder / "libmodel.so").read_bytes())
    assert {b"libc"} <= set(names) <= {b"libc", b"libm", b"libpthread", b"libdl"}


def test_mistakes_have_codes_and_messages(encoder):
    run, folder = encoder
    library, good = Library(folder), networks.sentence(2, 5)
    name, ids = next(iter(good.items()))
    mistakes = {
        f"1: input '{name}' must have dtype int64, not int32": {name: ids.astype("i")},
        f"1: input '{name}' must have 2 axes, not 1": {name: ids[0]},
        r"1: the shapes \[1,5\], \[2,5\] do not fit: .*the model takes": {name: ids[:1]},
        "1: the shapes .* with length <= 20": networks.sentence(1, 21),
        "1: there is no input 'other'": {"other": ids},
        "2: in layer .* out of range": {name: ids + 10**6},
    }
    for message, change in mistakes.items():
        with pytest.raises(CError, match=message):
            library(good | change)
    with pytest.raises(CError, match=f"1: input '{name}' is missing"):
        library({})
    with pytest.raises(CError, match="has no sessions"):
        library.session()
    assert_same(library(good), run(good))


def test_weights_that_are_not_its_own_are_refused(encoder, tmp_path):
    _, folder = encoder
    whole, path = (folder / "model.weights").read_bytes(), tmp_path / "other.weights"
    with pytest.raises(CError, match=r"3: cannot open .*No such file"):
        Library(folder, path)
    flipped = whole[:999] + bytes([whole[999] ^ 128]) + whole[1000:]
    for data, message in ((whole[:-8], "3: .* bytes, and this"), (flipped, "3: .* is damaged")):
        path.write_bytes(data)
        with pytest.raises(CError, match=message):
            Library(folder, path)


def test_a_session_grows_is_reordered_and_survives_a_mistake(tmp_path):
    run = exported(decoders.decoder(), tmp_path)
    ours, theirs = Library(tmp_path).session(), run.session()
    for _ in range(2):
        for n, inputs in enumerate(decoders.tokens(3, [100, 1, 49, 1, 1, 90, 1])):
            assert_same(ours(inputs), theirs(inputs))
            with pytest.raises(CError, match="out of range"):
                ours({"ids": inputs["ids"] + 50})
            for session in (ours, theirs):
                session.reorder([[2, 0, 0], [1, 1, 2]][n % 2])
        with pytest.raises(CError, match="there is no row 3"):
            ours.reorder([3])
        for session in (ours, theirs):
            session.reset()
    session, calls = run.session(), decoders.tokens(1, [5, 1, 1])
    assert_same(example(tmp_path, calls, "--session"), [session(x) for x in calls][-1])


@pytest.mark.slow
def test_a_session_follows_a_merged_decoder(tmp_path):
    exported(model := decoders.merged_decoder(), tmp_path)
    assert_follows(Library(tmp_path).session(), model)


def test_an_empty_tensor_is_taken_only_where_every_layer_is_defined(tmp_path):
    text = "net (float[n, m] x) => (y) { y = ArgMax<axis = 1>(x) }"
    run, library = exported(decoders.parsed(text), tmp_path), Library(tmp_path)
    assert_same(library(no_rows := {"x": np.zeros((0, 4), "f")}), run(no_rows))
    with pytest.raises(CError, match=r"1: the shapes \[4,0\]"):
        library({"x": np.zeros((4, 0), "f")})


def test_a_loop_draws_pythons_random_numbers(tmp_path):
    text = """net (int64 n, float[3] x) => (y, all) <bool on = {1}> {
        y, all = Loop(n, on, x) <body = turn (int64 i, bool go, float[3] v) => (still, w, noise) {
            noise = RandomNormalLike<seed = 7.0>(v)
            w = Add(v, noise)
            still = Identity(go)
        }>
    }"""
    run, library = exported(decoders.parsed(text), tmp_path), Library(tmp_path)
    for turns in (2, 0, 900):
        inputs = {"n": np.array(turns), "x": np.ones(3, "f")}
        assert_same(library(inputs), run(inputs))


def test_sizes_from_data_and_names_that_look_like_code(tmp_path):
    model = decoders.parsed("net (float[n] x) => (y) { y = NonZero(x) }")
    name = model.graph.node[0].output[0] = model.graph.output[0].name = '"}; */ %n \\ é??/'
    run, library = exported(model, tmp_path), Library(tmp_path)
    for x in ([0, 0], [1, 0, 2], np.arange(5000) % 7):
        inputs = {"x": np.array(x, "f")}
        assert_same(library(inputs), run(inputs))

    results, count = Results(), c_size_t(1)
    library.call("run", library.model, tensors(inputs), count, byref(results))
    assert results.tensors[0].name.decode() == name
    inside = tensors({"x": results.tensors[0].view().view("f")[0]})
    with pytest.raises(CError, match="lies in the results"):
        library.call("run", library.model, inside, count, byref(results))


@pytest.mark.skipif(Target.host().machine != "x86_64", reason="it names x86 CPUs")
def test_the_best_of_several_cpus_is_chosen_and_an_older_one_refused(tmp_path):
    if not shutil.which("qemu-x86_64"):
        pytest.skip("qemu-x86_64 is not installed")
    text = "net (float[n, 40] x) => (y) { y = MatMul(x, w) }"
    path = networks.save(tmp_path / "m.onnx", text, weights={"w": (40, 24)})
    names = ["x86-64-v2", "sapphirerapids", "x86-64-v3"]
    targets = [word for name in names for word in ("--target", f"cpu -mcpu={name}")]
    assert main(["compile", str(path), "--format", "c", "-o", str(tmp_path), *targets]) == 0
    library, inputs = Library(tmp_path), {"x": networks.floats(3, 40)}
    networks.assert_right(library, path, inputs)
    assert b"x86-64-v2" not in library.c.tunebook_target(library.model)

    def on(cpu):
        return example(tmp_path, [inputs], through=["qemu-x86_64", "-cpu", cpu])

    networks.assert_right(lambda _: on("Nehalem"), path, inputs)
    assert re.search("x86-64-v2.*this CPU lacks popcnt, sse4.1, sse4.2", on("core2duo"))


def test_a_library_for_aarch64_runs_there(tmp_path):
    for program in ("qemu-aarch64", compiler := "aarch64-linux-gnu-gcc"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    model = tuner.load_onnx(decoders.decoder(), {"b": 1}, "int8")
    tuner.compile(model, "cpu -mcpu=neoverse-n1 -threads=2").save(tmp_path, format="c")
    calls, session = decoders.tokens(1, [9, 1]), tuner.compile(model).session()

    def on(cpu):
        qemu = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"]
        return example(tmp_path, calls, "--session", compiler=compiler, through=qemu)

    expected = [session(x) for x in calls][-1]["logits"]
    np.testing.assert_allclose(on("neoverse-n1")["logits"], expected, atol=1e-4)
    assert "this CPU lacks dotprod" in on("cortex-a53")


def test_what_cannot_be_exported_leaves_nothing(encoder, tmp_path, monkeypatch):
    run, out = encoder[0], tmp_path / "out"
    run.save(saved := tmp_path / "saved.tunebook")
    with pytest.raises(ArgumentError, match=r"save tuner\.compile\(run\.model\) for C"):
        tuner.load(saved).save(out, format="c")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(TargetError, match="could not link"):
        run.save(out, format="c")
    monkeypatch.delenv("CC")
    monkeypatch.setattr(linking.shutil, "which", lambda _: None)
    monkeypatch.setattr(linking.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(TargetError, match=r"install cc, or pip install 'tunebook\[c\]'"):
        run.save(out, format="c")
    assert not out.exists()


def test_exporting_spares_the_users_own_files(encoder, tmp_path):
    run, _ = encoder
    for name in ("model.h", "example.c"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(ArgumentError, match=r"a model\.h that tunebook did not write"):
        run.save(tmp_path, format="c")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine", "mine"]
    shutil.copy(encoder[1] / "model.h", tmp_path)
    run.save(tmp_path, format="c")
    assert (tmp_path / "example.c").read_text() == "mine" and (tmp_path / "libmodel.so").exists()

"""Kernel Tuner's caches, T4 files and vLLM's folders."""

import gzip
import json

import pytest

import tuner
from registry import Registry, dispatch
from registry.errors import RegistryError
from registry.exchange import export_records, import_records
from registry.target.gpu import Gpu
from tuner.cli import main

ENTRIES = [{"x": 16, "y": 1, "time": 4.0}, {"x": 32, "y": 1, "time": "CompilationFailedConfig"}]
ENTRIES += [{"x": 64, "y": 1, "time": 2.5, "timestamp": "2023-12-22 13:17:23.719843+00:00"}]
HEADER = {"device_name": "NVIDIA A100", "kernel_name": "blur", "problem_size": [512, 256]}


def cache(**header):
    """As Kernel Tuner writes it: the header spread out, then an entry a line."""
    start = json.dumps(HEADER | header | {"tune_params": {"x": [], "y": []}, "cache": {}}, indent=0)
    return start[:-3] + ",".join(f'\n"{e["x"]},1": {json.dumps(e)}' for e in ENTRIES) + "}\n}"


def results(db):
    return [(x.config, x.status, x.seconds) for x in db.find()]


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry


def test_a_cache_is_served_and_goes_through_t4_unchanged(db, tmp_path):
    (path := tmp_path / "blur.json.gz").write_bytes(gzip.compress(cache().encode()))
    assert [import_records(db, path).added for _ in range(2)] == [3, 0]
    assert [x[1:] for x in results(db)] == [("ok", 0.004), ("error", None), ("ok", 0.0025)]
    blur = tuner.tunable({"x": [16, 32, 64]}, name="blur", key=lambda *size: size)(
        lambda *size, x: x
    )
    with dispatch(db):
        assert blur.resolve(500, 300, target="cuda -arch=sm_80 -model=a100-108sm").config == {
            "x": 64
        }
    export_records(db, t4 := tmp_path / "t4.json", format="t4")
    assert json.loads(t4.read_text())["results"][1]["invalidity"] == "compile"
    with pytest.raises(RegistryError, match="give --name and --target"):
        import_records(db, t4)
    assert (
        main(
            [
                "import",
                str(t4),
                "--name",
                "blur",
                "--target",
                "A100",
                "--db",
                str(tmp_path / "b.db"),
            ]
        )
        == 0
    )
    with Registry(tmp_path / "b.db") as other:
        assert results(other) == results(db) and list(other.definitions()) == list(db.definitions())


def test_a_cache_that_is_cut_anywhere_gives_its_complete_entries(tmp_path):
    text, db = cache(), Registry(":memory:")
    ends = [text.index(json.dumps(entry)) + len(json.dumps(entry)) for entry in ENTRIES]
    for length in range(text.index('"16,1"'), len(text) + 1):
        (path := tmp_path / "cut.json").write_text(text[:length])
        report = import_records(db, path)
        assert report.added + report.present == sum(end <= length for end in ends), length
        assert report.skipped <= 1


def test_a_cache_without_a_device_needs_one_and_a_bad_entry_costs_only_itself(db, tmp_path):
    (path := tmp_path / "a.json").write_text(cache(device_name="").replace('"x": 32', '"x" 32'))
    with pytest.raises(RegistryError, match="give --target"):
        import_records(db, path)
    report = import_records(db, path, target="W7800")
    assert (report.added, [x.line for x in report.problems]) == (2, [cache().count("\n") - 1])


def test_numbers_may_be_written_as_text_or_with_a_point(db, tmp_path):
    (path := tmp_path / "a.json").write_text(cache())
    import_records(db, path)
    text = (
        cache(problem_size=[512.0, "256"]).replace(": 4.0", ': " 4.0"').replace(": 64,", ": 64.0,")
    )
    path.write_text(text)
    assert (import_records(db, path).present, len(list(db.definitions()))) == (3, 1)
    path.write_text(cache().replace(": 4.0", ': "4,0"'))
    assert "'4,0' is not a plain number" in str(import_records(db, path).problems[0])
    result = {"configuration": {"x": 1.0}, "invalidity": "correct", "correctness": "1"}
    result["measurements"] = [{"name": "time", "value": "2.5e-1", "unit": "s"}]
    path.write_text(json.dumps({"metadata": {"problem_size": 8.0}, "results": [result]}))
    import_records(db, path, name="scale", target="A100")
    scale = tuner.tunable({"x": [0.5, 1.0]}, name="scale", key=lambda n: n)(lambda n, x: x)
    with dispatch(db):
        answer = scale.resolve(8, target="A100")
    assert (repr(answer.config), answer.record.seconds) == ("{'x': 1.0}", 0.25)
    assert "the key" not in answer.explain()


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA A100-PCIE-40GB",
        "NVIDIA A100 80GB PCIe",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H20-3e",
        "NVIDIA L40S",
        "NVIDIA GeForce RTX 2080 Ti",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "Tesla V100-SXM2-16GB",
        "NVIDIA H200 NVL",
    ],
)
def test_a_file_for_vllm_has_the_name_that_the_driver_gives(db, tmp_path, name):
    kernel = tuner.tunable({"x": [1]}, key=lambda: {"E": 8.0, "M": 1}, name="moe")(lambda x: x)
    target = f"cuda -arch=sm_80 -model={Gpu(name, 'sm_80', False, 80).model}"
    kernel.commit(db, {"x": 1}, target=target)
    export_records(db, tmp_path, format="vllm", overwrite=True)
    device = name.removesuffix(" NVL").replace(" ", "_")
    assert folder(tmp_path) == {f"E=8,device_name={device}.json": {"1": {"x": 1}}}


FILES = {
    "E=8,N=14336,device_name=NVIDIA_H200.json": {
        "1": {"M_": 16, "warps": 4},
        "64": {"M_": 64, "warps": 8},
    },
    "triton_3_2_0/E=256,N=128,device_name=MI300X,dtype=fp8_w8a8,block_shape=[128, 128].json": {
        "triton_version": "3.2.0",
        "2": {"M_": 32, "warps": 4},
    },
}


def folder(path):
    return {
        file.relative_to(path).as_posix(): json.loads(file.read_text())
        for file in path.rglob("*.json")
    }


def test_a_folder_of_vllms_goes_in_and_out_equal_and_serves_the_nearest_batch(db, tmp_path):
    for name, content in FILES.items():
        (file := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(content))
    (tmp_path / "in" / "README").write_text("Not a configuration")
    assert import_records(db, tmp_path / "in").added == 3
    export_records(db, tmp_path / "all.db")
    export_records(tmp_path / "all.db", tmp_path / "out", format="vllm")
    assert folder(tmp_path / "out") == FILES

    @tuner.tunable(
        {"M_": [16, 32, 64], "warps": [4, 8]}, key=lambda n: {"E": 8, "N": 14336, "M": n}
    )
    def fused_moe(tokens, *, M_, warps): ...

    h200 = "cuda -arch=sm_90 -model=h200-132sm"
    with dispatch(db):
        assert [fused_moe.resolve(n, target=h200).config["M_"] for n in (2, 40)] == [16, 64]
    fused_moe.tune(db, 64, target=h200, measure=lambda config: config["M_"] + config["warps"])
    with pytest.raises(RegistryError, match="--force"):
        export_records(db, tmp_path / "out", format="vllm")
    export_records(db, tmp_path / "out", format="vllm", overwrite=True)
    assert folder(tmp_path / "out")[next(iter(FILES))]["64"] == {"M_": 16, "warps": 4}


def test_an_export_never_writes_outside_its_folder(db, tmp_path):
    (file := tmp_path / next(iter(FILES))).write_text('{"1": {"warps": 4}}')
    import_records(db, file)
    export_records(db, lines := tmp_path / "all.jsonl")
    lines.write_text(lines.read_text().replace('"file":"', '"file":"../'))
    import_records(hostile := tmp_path / "hostile.db", lines)
    with pytest.raises(RegistryError, match="outside the folder"):
        export_records(hostile, tmp_path / "out", format="vllm")

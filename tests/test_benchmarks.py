"""The benchmarks run to their end at a tiny size. Small networks stand in for the downloads."""

import os
import re
import shlex
import timeit
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from scripts.benchmarks import harness
from scripts.benchmarks.__main__ import BENCHMARKS, main
from tests.tuner.frontends.onnx.networks import save

torch = pytest.importorskip("torch", reason="PyTorch comes with the bench extra")
transformers = pytest.importorskip("transformers", reason="it comes with the bench extra")

ROOT = Path(__file__).parents[1]
# The arguments of each, and what its output must have
QUICK = {
    "sequences": ("--only top-5-of-50000 --rounds 1", "× ONNX Runtime"),
    "suite": ("'dense(f32[4,32],const.f32[32,32])' --trials 0 --rounds 1", r"worst line +\d"),
}
SLOW = {
    "cores": ("--only resnet18 --turn-seconds 0.1 --rounds 1", r"× the best fixed split"),
    "deploy": ("--only minilm --rounds 1", r"the same bits.*\n.*× ONNX Runtime"),
    "four_bits": ("--seconds 0 --tokens 4 --prompt 8 --rounds 1", r"8 tokens: .*× ONNX Runtime"),
    "interfaces": ("--only small --rounds 1", r"from_torch, large: \d"),
    "own_kernels": ("times.csv --devices 2 --seeds 1 --alone", r"random +16 trials: 0?1?\.\d"),
    "padding": ("--only mpnet --sentences 4 --batches 2 --rounds 1", r"real: .*× ONNX Runtime"),
    "perplexity": ("--length 8 --chunks 1", r"4 bits: perplexity \d"),
    "plans": ("--only small --seconds 5 --budgets 0.03 --control '' --rounds 1", r"At 0.03: \d"),
    "precisions": ("--only resnet18 --seconds 0 --rounds 1", r"int8\n.*\nGeometric mean"),
    "programs": ("--only loop --rounds 1", r"loop, .*× ONNX Runtime"),
    "sharing": ("--only dense --tuned 1 --asked 2 --trials 1 --rounds 1", r"at worst \d"),
    "startup": ("--only resnet18 --rounds 1", r"ONNX Runtime: 4 processes hold [1-9]"),
    "store": ("--records 50 --rounds 1", r"× the time of bare SQLAlchemy"),
    "torch_compile": ("--only small --seconds 0 --rounds 1", r"× frozen Inductor"),
    "torch_generate": ("--tokens 2", r"frozen: .*× eager"),
    "tvm": ("--only dense --trials 8", r"the trials a second"),
}


def status_of(command):
    with pytest.raises(SystemExit) as end:
        main(shlex.split(command))
    return end.value.code


def small_classifier():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers).eval()


def small_decoder(*_, **__):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=40000, initializer_range=0.3, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def small_encoder(_):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))


class Tokenizer(SimpleNamespace):
    def __call__(self, text, padding=False, **_):
        if not padding:
            return {"input_ids": [5, 17, 3] * (1 + len(text) // 1000) + [9] * (len(text) > 1000)}
        mask = torch.ones(len(text), 5, dtype=torch.int64).tril(1).numpy()
        return {"input_ids": mask * 7, "attention_mask": mask, "token_type_ids": mask * 0}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Nothing is written to the user's cache, and a turn of a race is one call."""
    rows = (f"{a},{b},{a + b},{a * b}" for a in range(1, 4) for b in range(1, 3))
    (tmp_path / "times.csv").write_text("\n".join(["a,b,one,other", *rows]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("scripts.benchmarks.cache.CACHE", tmp_path / "cache")
    monkeypatch.setattr("tuner.measure.race._turn", lambda call, _: timeit.timeit(call, number=1))


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    from scripts.benchmarks import catalogue, torch_compile

    given = ", ".join(
        f"int64[batch_size, sequence_length] {name}"
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    text = f"net ({given}) => (y) {{ x = Gather (table, input_ids) y = MatMul (x, w) }}"
    encoder = save(tmp_path / "encoder.onnx", text, weights={"table": (30000, 8), "w": (8, 8)})
    pictures = catalogue.inputs.pictures(8)
    small = catalogue.exported("small", small_classifier, lambda: pictures, is_transformer=False)
    monkeypatch.setitem(catalogue.PRETRAINED, "small", small)
    monkeypatch.setitem(torch_compile.NETWORKS, "small", small_classifier)
    monkeypatch.setattr(catalogue.modules, "resnet18", small_classifier)
    monkeypatch.setattr(catalogue.modules, "smollm2", small_decoder)
    monkeypatch.setattr(catalogue.files, "hf_hub_download", lambda *_: encoder)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", small_encoder)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
    for name in ("TUNEBOOK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):  # One benchmark changes them.
        monkeypatch.setenv(name, str(tmp_path / name))


def test_the_manual_gives_every_benchmark_with_options_that_exist(capsys):
    text = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    commands = re.findall(r"`scripts/bench ([a-z_]+)([^`]*)`", text)
    assert {name for name, _ in commands} == BENCHMARKS.keys()
    for name, options in commands:
        assert status_of(f"{name} --help") == 0
        known = re.findall(r"--[a-z-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[a-z-]+", options)) <= set(known)


def test_every_benchmark_is_run():
    # That one needs CTranslate2, and files from Optimum.
    assert BENCHMARKS.keys() - {"encoder_decoders"} == (QUICK | SLOW).keys()


def test_an_unknown_name_is_refused(capsys):
    assert status_of("plan") == "error: there is no benchmark 'plan'"
    assert status_of("sequences --only lstm") == 2
    assert "'lstm': choose from lstm-128-batch-1" in capsys.readouterr().err


def test_a_wrong_result_ends_the_run():
    engines = {"ours": lambda x: {"y": x, "z": x + 1}, "theirs": lambda x: [x, x]}
    with pytest.raises(SystemExit, match="ours differs from theirs"):
        harness.compare("row", engines, [np.ones(3)], rounds=1)


def test_a_ratio_is_the_median_within_rounds(capsys):
    assert harness.report("row", {"ours": [1, 2, 4], "peer": [3, 10, 4]}) == {"peer": 3}
    assert "3.00× peer" in capsys.readouterr().out


@pytest.mark.parametrize("name", QUICK)
def test_it_runs(name, scratch, capfd):
    arguments, ending = QUICK[name]
    assert status_of(f"{name} {arguments}") == 0
    assert re.search(ending, capfd.readouterr().out)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SLOW)
def test_it_runs_on_stand_ins(name, scratch, stand_ins, monkeypatch, capfd):
    if name == "tvm" and "TUNEBOOK_TVM_PYTHON" not in os.environ:
        pytest.skip("opt-in: set TUNEBOOK_TVM_PYTHON")
    if name in ("interfaces", "plans", "precisions"):
        pytest.importorskip("openvino", reason="scripts/bench installs OpenVINO")
    # Inductor takes a minute, and a new process has no stand-ins.
    if name.startswith(("interfaces", "torch_")):
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        monkeypatch.setattr(harness, "in_new_process", lambda function, *given: function(*given))
    arguments, ending = SLOW[name]
    assert status_of(f"{name} {arguments}") == 0
    assert re.search(ending, capfd.readouterr().out)

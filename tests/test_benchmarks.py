"""Every benchmark runs to its end at a tiny size. Small networks stand in for the downloads."""

import importlib
import os
import re
import sys
import timeit
import wave
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tuner.frontends.onnx.networks import save

torch = pytest.importorskip("torch", reason="PyTorch comes with the bench extra")
transformers = pytest.importorskip("transformers", reason="it comes with the bench extra")

FOLDER = Path(__file__).parents[1] / "scripts" / "benchmarks"
DENSE = "dense(f32[4,32],const.f32[32,32])"
TEXT = "--seconds 0 --tokens 4 --prompt 8 --rounds 1"
# The arguments of each, and what the end of its output must have.
RUNS = {
    "architectures": ("DistilBert", r"DistilBert.*100"),
    "attention": ("--length 32 --heads 1 --width 8 --rounds 1", r"causal .*× PyTorch"),
    "bulk": ("--resumed 1 --trials 1 --filled 2 --fill-trials 1", r"2 +\d+ ms"),
    "cores": ("resnet18 --threads 1 2 --seconds 0.1 --rounds 1", r"× the best fixed split"),
    "decoding": (f"{TEXT} --far 8", r"8 tokens: [\d.]+× ONNX Runtime"),
    "deploy": ("minilm --rounds 1", r"the same bits.*\n.* of ONNX Runtime"),
    "detection": ("--size 64 --seconds 0 --rounds 1 --no-inductor", r"× eager"),
    "dispatch": ("--layers dense --sizes 3 --requests 1 --rounds 1", r"speed/NumPy"),
    "fleet": ("--trials 2 --sizes 1 --only small", r"\d  dense"),
    "four_bits": (TEXT, r"8 tokens: .*× ONNX Runtime"),
    "heads": ("--heads transposed --seconds 0 --asked 1 --rounds 1", r"means: transposed \d"),
    "image_sizes": ("--network resnet18 --sides 16 24 --singles 1 --rounds 1", r"× fixed"),
    "int8": ("--shape 4 16 16 --trials 1", r"MatMulInteger .* as fast"),
    "models": ("resnet18 --seconds 0 --batches 1 --rounds 1", r"batch 1: .*× PyTorch"),
    "own_kernels": ("times.csv --devices 2 --seeds 1 --alone", r"random +16 trials: 0?1?\.\d"),
    "padding": ("--network mpnet --sentences 4 --batches 2 --rounds 1", r"real: .*× ONNX Runtime"),
    "payoff": ("--network resnet18 --precision float32 --seconds 4", r"[\d.]+× the defaults"),
    "perplexity": ("--length 8 --chunks 1", r"4 bits: perplexity \d"),
    "plans": ("--network resnet50 --seconds 5 --budgets 0.03 --rounds 1 --control", r"At 0.03: \d"),
    "precisions": ("--network resnet18 --seconds 0 --rounds 1", r"int8\n.*\nGeometric mean"),
    "programs": ("--model loop --rounds 1", r"loop: .*× ONNX Runtime"),
    "relatives": ("--trials 4 --seeds 1", r"× geometric mean"),
    "search": ("--trials 4 --seeds 1 --only dense", r"MB"),
    "sequences": ("--case top-5-of-50000 --rounds 1", "× ONNX Runtime"),
    "sharing": ("--layers dense --tuned 1 --asked 2 --trials 1 --rounds 1", r"Least: \d"),
    "speech": ("tone.wav", r"int8: error at most 0.0\d+, 1 of 1"),
    "startup": ("--rounds 1 --network resnet18", r"ONNX Runtime: one process holds"),
    "store": ("--records 50 --rounds 1", r"peak memory, import"),
    "suite": (f"{DENSE} --trials 1 --rounds 1", r"worst line +\d"),
    "torch_compile": ("--network resnet18 --seconds 0 --rounds 1", r"mean: [\d.]+× Inductor"),
    "torch_generate": ("--tokens 2", r"frozen: peak .* 3 of 3 texts"),
    "traffic": ("--seconds 0 --shapes 2 --singles 1 --rounds 1", r"Against fixed shapes"),
    "tvm": ("--trials 8 --only dense", r"the trials a second"),
}
SLOW = (
    "architectures",
    "bulk",
    "image_sizes",
    "padding",
    "cores",
    "deploy",
    "detection",
    "heads",
    "payoff",
    "precisions",
    "sharing",
    "traffic",
    "torch_generate",
    "perplexity",
    "plans",
    "decoding",
    "fleet",
    "four_bits",
    "relatives",
    "search",
    "speech",
    "startup",
    "store",
)


def small_classifier():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*layers)

        def forward(self, image):
            return self.layers(image)

    return Classifier().eval()


def small_decoder(*_, **__):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=40000, initializer_range=0.3, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def small_whisper(_):
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sides.items()}
    config = transformers.WhisperConfig(d_model=16, num_mel_bins=8, **sizes)
    return transformers.WhisperForConditionalGeneration(config)


def small_encoder(_):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))


class Tokenizer(SimpleNamespace):
    def __call__(self, text, padding=False, **_):
        if not padding:
            return {"input_ids": [5, 17, 3] * (1 + len(text) // 1000) + [9] * (len(text) > 1000)}
        mask = torch.ones(len(text), 5, dtype=torch.int64).tril(1).numpy()
        return {"input_ids": mask * 7, "attention_mask": mask, "token_type_ids": mask * 0}

    def apply_chat_template(self, *_, **__):
        return [5, 17, 3]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    from scripts.benchmarks import (
        models_networks,
        plans_networks,
        quantized_files,
        relatives,
        search,
        torch_compile,
        torch_generate,
    )

    folder = tmp_path_factory.mktemp("benchmarks")
    given = ", ".join(
        f"int64[batch_size, sequence_length] {name}"
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    text = f"net ({given}) => (y) {{ x = Gather (table, input_ids) y = MatMul (x, w) }}"
    encoder = save(folder / "encoder.onnx", text, weights={"table": (30000, 8), "w": (8, 8)})
    rows = (f"{a},{b},{a + b},{a * b}" for a in range(1, 5) for b in range(1, 5))
    (folder / "times.csv").write_text("\n".join(["a,b,one,other", *rows]))
    with wave.open(str(folder / "tone.wav"), "wb") as tone:
        tone.setparams((1, 2, 16_000, 0, "NONE", ""))
        tone.writeframes(bytes(range(256)) * 8)
    inputs = torch_compile.NETWORKS["resnet18"][1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(FOLDER.parents[1]))
        patch.setattr(models_networks, "CACHE", folder / "cache")
        patch.setattr(models_networks, "resnet18", small_classifier)
        patch.setattr(models_networks, "hf_hub_download", lambda *_: encoder)
        pictures = [{"image": x[None]} for x in quantized_files.images(8, seed=0)]
        small = plans_networks.Sampled(models_networks.resnet18_file, lambda: pictures, False)
        patch.setitem(plans_networks.NETWORKS, "resnet50", small)
        patch.setitem(torch_compile.NETWORKS, "resnet18", (small_classifier, inputs))
        patch.setattr(torch_generate, "_in_new_process", torch_generate.generated)
        patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", small_decoder)
        patch.setattr(transformers.AutoModel, "from_pretrained", small_encoder)
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
        patch.setattr(
            transformers.WhisperForConditionalGeneration, "from_pretrained", small_whisper
        )
        patch.setattr(relatives, "FAMILIES", [["relu(f32[64,64])", "relu(f32[32,64])"]])
        patch.setitem(search.PROBLEMS, "dense", (DENSE, [DENSE.replace("4", "8")]))
        patch.setattr("tuner.measure.race._turn", lambda call, _: timeit.timeit(call, number=1))
        yield


def test_every_benchmark_is_listed():
    scripts = {x.stem for x in FOLDER.glob("*.py") if "\nif __name__" in x.read_text("utf-8")}
    # Two serve others, and the last needs CTranslate2 and files from Optimum.
    assert scripts - {"store_tvm", "mask_rcnn_export", "encoder_decoders"} == RUNS.keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in RUNS]
)
def test_it_runs(name, stand_ins, monkeypatch, capfd):
    if name == "tvm" and "TUNEBOOK_TVM_PYTHON" not in os.environ:
        pytest.skip("opt-in: set TUNEBOOK_TVM_PYTHON")
    if name == "detection":
        pytest.importorskip("torchvision", reason="opt-in: see the top of the benchmark")
    if name in ("image_sizes", "precisions", "traffic"):
        pytest.importorskip("openvino", reason="scripts/bench installs OpenVINO")
    if name.startswith("torch_"):  # Inductor takes a minute.
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    arguments, ending = RUNS[name]
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    monkeypatch.setenv("TUNEBOOK_CACHE_DIR", os.environ["TUNEBOOK_CACHE_DIR"])  # Some change it.
    try:
        status = importlib.import_module(f"scripts.benchmarks.{name}").main()
    except SystemExit as end:
        status = end.code
    assert not status
    assert re.search(ending, capfd.readouterr().out)

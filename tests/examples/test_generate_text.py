"""The example exports a language model, and its session generates what PyTorch does."""

import itertools

import pytest

import tuner
from examples.generate_text import export, generate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_small_llama_generates_pytorchs_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    network, prompt = transformers.LlamaForCausalLM(config).eval(), [5, 17, 3, 60, 8]
    export(network, tmp_path / "decoder.onnx")
    tuner.compile(tuner.load_onnx(tmp_path / "decoder.onnx", {"batch": 1})).save(tmp_path / "saved")
    session = tuner.load(tmp_path / "saved").session()
    expected = network.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    assert prompt + list(itertools.islice(generate(session, prompt), 20)) == expected[0].tolist()
    assert len(session._growths) == 4

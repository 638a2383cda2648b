"""Architectures from `transformers`, small and with random weights, through `torch.compile`.

Each must give PyTorch's results. The share is of the FLOPs that PyTorch counts in an eager call:
those that it no longer counts in a compiled one are ours.
"""

from __future__ import annotations

import argparse
import time
import warnings
from typing import Any

import torch
import transformers
from torch.utils import _pytree as pytree

from scripts.benchmarks.race import describe_machine, require_same

_LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = {**_LAYERS, "vocab_size": 500, "pad_token_id": 0}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "use_cache": False}
_BOTH_WAYS = {
    "d_model": 64,
    "vocab_size": 500,
    "pad_token_id": 0,
    "use_cache": False,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}
_IMAGES = {**_LAYERS, "image_size": 64, "patch_size": 8}
_WAVES = {
    **_LAYERS,
    "conv_dim": (32, 32, 32),
    "conv_stride": (5, 4, 2),
    "conv_kernel": (10, 8, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 64, 128]}

# Each has the inputs that it takes, and its configuration.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "Roberta": ("text", _TEXT),
    "DistilBert": ("text", {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4}),
    "Albert": ("text", {**_TEXT, "embedding_size": 32}),
    "DebertaV2": ("text", {**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "ModernBert": ("text", {**_TEXT, "local_attention": 8}),
    "GPT2": ("text", {"n_embd": 64, "n_layer": 2, "n_head": 4, "use_cache": False}),
    "Llama": ("text", _DECODER),
    "Qwen3": ("text", {**_DECODER, "head_dim": 16}),
    "Gemma2": ("text", {**_DECODER, "head_dim": 16, "sliding_window": 8}),
    "Mixtral": ("text", {**_DECODER, "num_local_experts": 4}),
    "Bloom": ("text", {"hidden_size": 64, "vocab_size": 500, "n_head": 4, "use_cache": False}),
    "T5": ("text answer", {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}),
    "Bart": ("text answer", _BOTH_WAYS),
    "CLIP": ("text image", {"text_config": _TEXT, "vision_config": _IMAGES}),
    "Dinov2": ("image", _IMAGES),
    "Beit": ("image", {**_IMAGES, "use_relative_position_bias": True}),
    "Swin": ("image", {"image_size": 64, "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4]}),
    "ConvNext": ("image", _STAGES),
    "MobileNetV2": ("image", {"depth_multiplier": 0.35, "initializer_range": 0.2}),
    "Segformer": ("image", {**_STAGES, "num_attention_heads": [1, 2, 4, 8]}),
    "Whisper": ("spectrum answer", {**_BOTH_WAYS, "max_source_positions": 50}),
    "Wav2Vec2": ("wave", _WAVES),
    "WavLM": ("wave", _WAVES),
    "Speech2Text": ("frames answer", {**_BOTH_WAYS, "conv_channels": 64}),
}


def built(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    kinds, settings = ARCHITECTURES[name]
    config = getattr(transformers, f"{name}Config")(**settings)
    mask = (torch.arange(24) < torch.tensor([[24], [17]])).long()
    inputs = {
        "text": {"input_ids": torch.randint(3, 500, (2, 24)), "attention_mask": mask},
        "answer": {"decoder_input_ids": torch.randint(3, 500, (2, 9))},
        "image": {"pixel_values": torch.randn(2, 3, 64, 64)},
        "wave": {"input_values": torch.randn(2, 2000)},
        "spectrum": {"input_features": torch.randn(2, 80, 100)},
        "frames": {"input_features": torch.randn(2, 100, 80)},
    }
    given = {key: x for kind in kinds.split() for key, x in inputs[kind].items()}
    return getattr(transformers, f"{name}Model")(config).eval(), given


def flops_in_pytorch(module: Any, inputs: dict[str, torch.Tensor]) -> int:
    """By the profiler, which unlike a dispatch mode leaves a compiled module as it is."""
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        module(**inputs)
    return sum(event.flops or _uncounted(event) for event in profile.events())


def _uncounted(event: Any) -> int:
    """Products for which the profiler has no formula."""
    if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu":
        queries, keys = event.input_shapes[:2]
        return 4 * torch.Size(queries).numel() * keys[2]
    if event.name == "aten::conv1d":
        (batch, _, length), weight = event.input_shapes[:2]
        return 2 * batch * length // event.concrete_inputs[3][0] * torch.Size(weight).numel()
    return 0


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench architectures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    names = parser.parse_args().names
    print(describe_machine("torch", "transformers"))
    warnings.filterwarnings("error", message=".*runs in PyTorch")
    for name in names:
        torch.compiler.reset()
        module, inputs = built(name)
        compiled, start = torch.compile(module, backend="tunebook"), time.perf_counter()
        with torch.no_grad():
            results = {"tunebook": compiled(**inputs), "PyTorch": module(**inputs)}
            seconds = time.perf_counter() - start
            share = 1 - flops_in_pytorch(compiled, inputs) / flops_in_pytorch(module, inputs)
        require_same({who: tensors_in(x) for who, x in results.items()}, "PyTorch")
        print(f"{name:12} right, {share:6.1%} compiled, first call {seconds:.1f} s", flush=True)


def tensors_in(result: object) -> list[Any]:
    leaves = (x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor))
    return [(x.float() if x.is_floating_point() else x).numpy() for x in leaves]


if __name__ == "__main__":
    main()

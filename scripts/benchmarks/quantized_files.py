"""The benchmarks' networks, quantised with ONNX Runtime's own tools."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization

from scripts.benchmarks import models_networks as networks


def images(count: int, seed: int) -> np.ndarray:
    """Made-up pictures whose detail fades with its frequency, as a photograph's does."""
    rng, f = np.random.default_rng(seed), np.fft.fftfreq(224)
    noise = rng.standard_normal((count, 1, 224, 224)) + 0.4 * rng.standard_normal(
        (count, 3, 224, 224)
    )
    pictures = np.fft.ifft2(np.fft.fft2(noise) / (np.hypot(f, f[:, None]) + 0.01)).real
    return np.clip(pictures / pictures.std((1, 2, 3), keepdims=True), -2.1, 2.6).astype(np.float32)


def static(
    name: str, source: Callable[[], Path], samples: Sequence[Mapping[str, np.ndarray]] = ()
) -> Path:
    """QDQ, with `uint8` activations and `int8` weights by channel, which suits both peers best."""

    def write(path: Path) -> None:
        feeds = iter(samples or [{"image": image[None]} for image in images(32, seed=1)])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(_without_shapes(source()), path, reader, **types)

    return networks.cached(f"{name}-qdq", write)


def dynamic(name: str, source: Callable[[], Path]) -> Path:
    """`int8` weights in the products, whose activations are quantised as they come."""

    def write(path: Path) -> None:
        quantization.quantize_dynamic(_without_shapes(source()), path, ["MatMul"], per_channel=True)

    return networks.cached(f"{name}-dynamic", write)


def four_bit_decoder() -> Path:
    """Every product in blocks of 32, and allowed `int8` activations."""

    def write(path: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.disable(logging.INFO)
        model = _without_shapes(networks.smollm2_file())
        # The last product reads the embeddings through a transpose, where the tool misses it.
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in [
            x for x in model.graph.node if x.op_type == "Transpose" and x.input[0] in weights
        ]:
            turned = onnx.numpy_helper.to_array(weights[node.input[0]]).T
            model.graph.initializer.append(onnx.numpy_helper.from_array(turned, node.output[0]))
            model.graph.node.remove(node)
        tool = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        tool.process()
        tool.model.save_model_to_file(str(path))

    return networks.cached("smollm2-q4", write)


def four_bit_bytes(path: Path) -> int:
    """Of the weights and scales that every token reads."""
    graph = onnx.load(path).graph
    read = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input}
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in graph.initializer if x.name in read)


def _without_shapes(path: Path) -> onnx.ModelProto:
    """The quantisers trip over stale ones."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model

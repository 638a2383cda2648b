"""ONNX Runtime on whole networks, and files that its own tools have quantised."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from registry import Target
from scripts.benchmarks.cache import cached
from scripts.benchmarks.harness import Engine, Feeds
from tuner.cli.commands.bench_model import onnx_runtime


def engine(path: Path) -> Engine:
    return functools.partial(onnx_runtime(path, Target.host().threads).run, None)


def decoder(path: Path) -> Callable[[], Engine]:
    """What starts a text, as our `session` does. The cache is passed back without a copy."""
    session = onnx_runtime(path, Target.host().threads)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]

    def start() -> Engine:
        cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}

        def step(inputs: Feeds) -> Feeds:
            logits, *presents = session.run(None, {**inputs, **cache})
            cache.update(zip(cache, presents, strict=True))
            return {"logits": logits}

        return step

    return start


def static_int8(name: str, source: Path, samples: Sequence[Feeds]) -> Path:
    """QDQ, with `uint8` activations and `int8` weights by channel, which suits OpenVINO too."""

    def write(path: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_static

        feeds = iter(samples)
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        types = {"activation_type": QuantType.QUInt8, "per_channel": True}
        quantize_static(_without_shapes(source), path, reader, **types)

    return cached(f"{name}-qdq", write)


def dynamic_int8(source: Path) -> Path:
    """`int8` weights in the products, whose activations are quantised as they come."""

    def write(path: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(_without_shapes(source), path, ["MatMul"], per_channel=True)

    return cached(f"{source.stem}-dynamic", write)


def four_bits(source: Path) -> Path:
    """Every product in blocks of 32, and allowed `int8` activations."""

    def write(path: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.disable(logging.INFO)
        graph = (model := _without_shapes(source)).graph
        # The last product reads the embeddings through a transpose, where the tool misses it.
        weights = {tensor.name: tensor for tensor in graph.initializer}
        for node in [x for x in graph.node if x.op_type == "Transpose" and x.input[0] in weights]:
            turned = onnx.numpy_helper.to_array(weights[node.input[0]]).T
            graph.initializer.append(onnx.numpy_helper.from_array(turned, node.output[0]))
            graph.node.remove(node)
        tool = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        tool.process()
        tool.model.save_model_to_file(str(path))

    return cached(f"{source.stem}-q4", write)


def _without_shapes(path: Path) -> onnx.ModelProto:
    """The quantisers trip over stale ones."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model

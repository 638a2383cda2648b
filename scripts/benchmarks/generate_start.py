"""An encoder-decoder's `generate` under `torch.compile`, and its first call in a new process.

It imports nothing of ours until the clock runs, since that is a part of the start.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

_PLAIN_SPEECH = {"language": "en", "task": "transcribe"}


def network_of(checkpoint: str) -> Any:
    kind = "AutoModelForSpeechSeq2Seq" if "whisper" in checkpoint else "AutoModelForSeq2SeqLM"
    return getattr(transformers, kind).from_pretrained(checkpoint, dtype="float32").eval()


def compiled(network: Any, precision: str | None, backend: Any = "tunebook") -> Any:
    """By the manual's recipe. No token is suppressed."""
    torch._dynamo.config.recompile_limit = 64
    options = {"freeze": True, "precision": precision}
    for part in (network, network.get_encoder()):
        part.forward = torch.compile(part.forward, backend=backend, options=options)
    network._reorder_cache = _reorder_own_tokens
    settings = network.generation_config
    settings.suppress_tokens = settings.begin_suppress_tokens = None
    return network


def _reorder_own_tokens(cache: Any, rows: torch.Tensor) -> Any:
    cache.self_attention_cache.reorder_cache(rows)  # A source's beams have heard the same.
    return cache


def generated(network: Any, inputs: Mapping[str, Any], beams: int, most: int, **wishes: Any) -> Any:
    wishes |= _PLAIN_SPEECH if "input_features" in inputs else {}
    wishes |= {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    with torch.inference_mode():
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        return network.generate(**tensors, max_new_tokens=most, **wishes)


def first_call(checkpoint: str, inputs: Mapping[str, Any], precision: str | None, most: int) -> str:
    """With the caches as they are. Ours is all that runs inside the back end, kernels included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        took = pool.submit(_timed, checkpoint, inputs, precision, most).result()
    ours = took["import"] + took["compile"] + took["call"]
    return (
        f"a new process's first generate, {took['graphs']} graphs: ours {ours:.2f} s "
        f"(import {took['import']:.2f}, graphs {took['compile']:.2f}, loading and kernels "
        f"{took['call']:.2f}), PyTorch's and transformers' {took['all'] - ours:.2f} s"
    )


def _timed(checkpoint: str, inputs: Mapping[str, Any], precision: str | None, most: int) -> Any:
    took: Any = Counter()

    @contextlib.contextmanager
    def clock(part: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            took[part] += time.perf_counter() - start

    def backend(*args: Any, **keywords: Any) -> Callable[..., Any]:
        with clock("import"):
            ours = torch._dynamo.lookup_backend("tunebook")
        with clock("compile"):
            function = ours(*args, **keywords)
        took["graphs"] += 1
        return clock("call")(function)

    transformers.logging.set_verbosity_error()
    network = network_of(checkpoint)
    with clock("all"):
        generated(compiled(network, precision, backend), inputs, 1, most)
    return took

"""An encoder-decoder's `generate` under `torch.compile`, and its first call in a new process.

It imports nothing of ours until the clock runs, since that is a part of the start.
"""

from __future__ import annotations

import compileall
import contextlib
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

_PLAIN_SPEECH = {"language": "en", "task": "transcribe"}


def network_of(checkpoint: str) -> Any:
    kind = "AutoModelForSpeechSeq2Seq" if "whisper" in checkpoint else "AutoModelForSeq2SeqLM"
    return getattr(transformers, kind).from_pretrained(checkpoint, dtype="float32").eval()


def compiled(network: Any, precision: str | None, backend: Any = "tunebook") -> Any:
    """By the manual's recipe. No token is suppressed."""
    transformers.logging.set_verbosity_error()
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
    for package in ("registry", "tuner"):  # As installing them does
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=2)
    given = [checkpoint, {name: x.tolist() for name, x in inputs.items()}, precision, most]
    command = [sys.executable, "-c", f"from {__name__} import report_times; report_times()"]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"error: the new process failed:\n{done.stderr}")
    took, again = json.loads(done.stdout.splitlines()[-1])
    ours = took["import"] + took["compile"] + took["call"]
    return (
        f"a new process's first generate, {took['graphs']} graphs: ours {ours:.2f} s "
        f"(import {took['import']:.2f}, finding graphs {took['compile']:.2f}, calls "
        f"{took['call']:.2f}, which next time take {again['call']:.2f}), "
        f"PyTorch's and transformers' {took['all'] - ours:.2f} s"
    )


def report_times() -> None:
    """In the new process: the seconds of each part, in its first call and in its second."""
    checkpoint, lists, precision, most = json.load(sys.stdin)
    inputs = {name: torch.tensor(x).numpy() for name, x in lists.items()}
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

    network, calls = network_of(checkpoint), []
    with clock("all"):
        compiled(network, precision, backend)
    for _ in range(2):
        with clock("all"):
            generated(network, inputs, 1, most)
        calls.append(dict(took))
        took.clear()
    print(json.dumps(calls))

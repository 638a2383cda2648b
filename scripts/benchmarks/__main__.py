"""`scripts/bench [NAME] [OPTION...]`: the one entry point of the benchmarks.

A benchmark is the function `main` of a module. Its parameters are the options, and the module's
docstring is the help. Only the chosen one is imported, since some need packages of their own.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from registry import TunebookError

BENCHMARKS = {
    "plans": "Plans against the fastest peer within the same error",
    "interfaces": "Each way to run a model, on a small input and a large one",
    "precisions": "Whole networks against ONNX Runtime and OpenVINO, by precision",
    "padding": "Batches of sentences against CTranslate2",
    "four_bits": "A decoder against llama.cpp",
    "perplexity": "What 4 bits cost that decoder",
    "encoder_decoders": "Whisper and T5 against CTranslate2",
    "programs": "Models with branches, loops and sizes from data",
    "sequences": "Recurrent layers, sorting and selecting",
    "torch_compile": "torch.compile against Inductor",
    "torch_generate": "The speed and memory of generate under torch.compile",
    "deploy": "The library for C, and our session inside other libraries",
    "cores": "Several clients of one model, and many threads",
    "startup": "From a new process to its first result",
    "suite": "Operators against NumPy, PyTorch and ONNX Runtime (the default)",
    "tvm": "The tuner beside TVM MetaSchedule",
    "own_kernels": "The search for your own kernels, beside other tuners",
    "sharing": "Shared schedules against tuning each size",
    "store": "The registry, up to a million records",
}


def main(arguments: Sequence[str]) -> None:
    """It ends by raising `SystemExit`."""
    name, *options = arguments or ["suite"]
    if name not in BENCHMARKS:
        asks = name in ("-h", "--help")
        if asks or (name.isidentifier() and not Path(name).exists()):
            lines = (f"  {each:18}{about}" for each, about in BENCHMARKS.items())
            print("usage: scripts/bench [NAME] [--help | OPTION...]", *lines, sep="\n")
            raise SystemExit(0 if asks else f"error: there is no benchmark {name!r}")
        name, options = "suite", list(arguments)
    module = importlib.import_module(f"scripts.benchmarks.{name}")
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(help=module.__doc__)(module.main)
    if "--help" not in options:
        print(importlib.import_module("scripts.benchmarks.harness").describe_machine(), flush=True)
    try:
        app(options, prog_name=f"scripts/bench {name}")
    except TunebookError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main(sys.argv[1:])

"""Run by programs.py: call a saved model where neither PyTorch nor ONNX can be imported."""

import importlib
import sys

import numpy as np

sys.modules.update(dict.fromkeys(("onnx", "onnxruntime", "torch")))
tuner = importlib.import_module("tuner")
saved, feeds, results = sys.argv[1:]
np.savez(results, *tuner.load(saved)(dict(np.load(feeds))).values())

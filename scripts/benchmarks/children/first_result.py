"""Run by startup.py: open a model, call it once, write the result, and wait to be looked at."""

import functools
import sys
import time

import numpy as np

engine, path, feeds, threads = sys.argv[1:]
if engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    run = functools.partial(onnxruntime.InferenceSession(path, options).run, None)
    (result,) = run(dict(np.load(feeds)))
else:
    import tuner

    run = tuner.load(path) if engine == "saved" else tuner.compile(tuner.load_onnx(path))
    (result,) = run(dict(np.load(feeds))).values()
print(time.monotonic(), flush=True)
sys.stdin.read()
np.save(feeds + ".npy", result)

"""Run by models.py: the seconds until ResNet-18 is ready, and the peak MB after ten calls."""

import re
import sys
import time
from pathlib import Path

engine, path, db, threads = sys.argv[1:]
started = time.perf_counter()
if engine == "tunebook":
    import tuner
    from registry import dispatch

    with dispatch(db):
        run = tuner.compile(tuner.load_onnx(path, {"batch": 1}))
else:
    import functools

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    run = functools.partial(onnxruntime.InferenceSession(path, options).run, None)
seconds = time.perf_counter() - started

import numpy as np  # noqa: E402  Its import is part of both engines' time.

for _ in range(10):
    run({"image": np.ones((1, 3, 224, 224), np.float32)})
# Unlike getrusage's figure, this one does not start from the parent's.
peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
print(seconds, int(peak[0]) / 1024)

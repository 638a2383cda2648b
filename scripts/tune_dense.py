"""Fill a registry with the dense layers of common models, at prime batch sizes.

Usage: python scripts/tune_dense.py [DB [TRIALS]]. Running it again resumes.
"""

import sys

import tuner
from registry import Workload, ops, te

BATCHES = [1, 2, 3, 5, 7, 13, 31, 61, 127]
FEATURES = [(768, 768), (768, 2304), (768, 3072), (3072, 768), (1024, 4096), (2048, 1000)]

layers = []
for inputs, outputs in FEATURES:
    x = te.placeholder((te.dim("batch"), inputs), "float32", name="x")
    w = te.placeholder((outputs, inputs), "float32", name="w", constant=True)
    layers.append(Workload([x, w], [ops.dense(x, w)], name=f"dense_{inputs}_{outputs}"))

db = sys.argv[1] if len(sys.argv) > 1 else "tunebook.db"
trials = int(sys.argv[2]) if len(sys.argv) > 2 else 64
results = tuner.tune(layers, db, trials=trials, dims={"batch": BATCHES}, progress=True)
sys.exit(any(result.error for result in results))

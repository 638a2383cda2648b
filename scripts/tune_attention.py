"""Fill a registry with the attention of BERT, ViT and a decoder's step, at prime batch sizes.

Usage: python scripts/tune_attention.py [DB [TRIALS]]. Running it again resumes.
"""

import sys

import tuner
from registry import Workload

BATCHES = [1, 2, 3, 5, 7]
LAYERS = {  # Heads, queries, keys, features of a head.
    "bert_128": (12, 128, 128, 64),
    "bert_384": (12, 384, 384, 64),
    "vit": (12, 197, 197, 64),
    "decode_1024": (16, 1, 1024, 128),
}

layers = []
for name, (heads, queries, keys, features) in LAYERS.items():
    q = f"f32[batch,{heads},{queries},{features}]"
    k = f"f32[batch,{heads},{features},{keys}]"
    v = f"f32[batch,{heads},{keys},{features}]"
    layers.append(
        Workload.parse(f"matmul(softmax(matmul({q}, {k}) * {features**-0.5}), {v})", name)
    )

db = sys.argv[1] if len(sys.argv) > 1 else "tunebook.db"
trials = int(sys.argv[2]) if len(sys.argv) > 2 else 64
results = tuner.tune(layers, db, trials=trials, dims={"batch": BATCHES}, progress=True)
sys.exit(any(result.error for result in results))

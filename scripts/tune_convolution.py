"""Fill a registry with the commonest convolutions of ResNet and MobileNet, at prime batch sizes.

Usage: python scripts/tune_convolution.py [DB [TRIALS]]. Running it again resumes.
"""

import sys

import tuner
from registry import Workload, ops, te

BATCHES = [1, 2, 3, 5, 7]
LAYERS = {  # Channels in and out, image size, kernel size, stride, groups.
    "stem": (3, 64, 224, 7, 2, 1),
    "conv3_56": (64, 64, 56, 3, 1, 1),
    "conv3_28": (128, 128, 28, 3, 1, 1),
    "conv3_14": (256, 256, 14, 3, 1, 1),
    "conv3_7": (512, 512, 7, 3, 1, 1),
    "downsample": (128, 256, 28, 3, 2, 1),
    "expand": (64, 256, 56, 1, 1, 1),
    "reduce": (1024, 256, 14, 1, 1, 1),
    "depthwise": (144, 144, 56, 3, 1, 144),
}

layers = []
for name, (inputs, outputs, image, kernel, stride, groups) in LAYERS.items():
    x = te.placeholder((te.dim("batch"), inputs, image, image), name="x")
    w = te.placeholder((outputs, inputs // groups, kernel, kernel), name="w", constant=True)
    y = ops.conv2d(x, w, stride=stride, padding=kernel // 2, groups=groups)
    layers.append(Workload([x, w], [y], name=name))

db = sys.argv[1] if len(sys.argv) > 1 else "tunebook.db"
trials = int(sys.argv[2]) if len(sys.argv) > 2 else 64
results = tuner.tune(layers, db, trials=trials, dims={"batch": BATCHES}, progress=True)
sys.exit(any(result.error for result in results))

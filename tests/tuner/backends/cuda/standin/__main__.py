"""`python -m tests.tuner.backends.cuda.standin COMMAND...` runs it against the stand-in driver."""

import subprocess
import sys
import tempfile

from tests.tuner.backends.cuda.standin import environment, missing

if lacking := missing():
    sys.exit(f"error: the stand-in driver needs {', '.join(lacking)}: see docs/gpu.md")
with tempfile.TemporaryDirectory(prefix="tunebook-standin-") as folder:
    sys.exit(subprocess.call(sys.argv[1:], env=environment(folder)))

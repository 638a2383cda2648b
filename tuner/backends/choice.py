"""The one place that asks for a target's kind."""

from __future__ import annotations

import functools
import pkgutil
from typing import cast

from registry.errors import TargetError
from registry.target import Target
from tuner.backends.protocol import Backend

# Classes by name, so that a process imports only the back ends that it uses.
BACKENDS = {
    "cpu": "tuner.backends.cpu.backend:CpuBackend",
    "cuda": "tuner.backends.cuda.backend:CudaBackend",
}


def backend_for(target: Target) -> Backend:
    if target.kind not in BACKENDS:
        raise TargetError(f"no back end compiles for '{target}'")
    return _instance(BACKENDS[target.kind])


@functools.cache
def _instance(name: str) -> Backend:
    return cast("Backend", pkgutil.resolve_name(name)())

"""A machine's identity and facts."""

from registry.target.target import (
    ISAS as ISAS,
    MAX_THREADS as MAX_THREADS,
    Caches as Caches,
    Target as Target,
)

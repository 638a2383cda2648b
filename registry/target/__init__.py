"""A machine's identity and facts."""

from registry.target.cpu import CACHE_LINE, ISAS, MAX_THREADS, Caches
from registry.target.target import KINDS, Kind, Target

__all__ = ["CACHE_LINE", "ISAS", "KINDS", "MAX_THREADS", "Caches", "Kind", "Target"]

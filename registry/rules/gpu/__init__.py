"""The rules for GPUs. `GPU_RULES`, in `space.py`, gives their order."""

from registry.rules.gpu.auto_bind import auto_bind
from registry.rules.gpu.cache_reads import cache_reads
from registry.rules.gpu.cross_thread import cross_thread
from registry.rules.gpu.recompute import recompute
from registry.rules.gpu.rows import fuse_rows
from registry.rules.gpu.split_reduction import split_reduction
from registry.rules.gpu.tiling import multi_level_tiling
from registry.rules.gpu.transpose import transpose

__all__ = [
    "auto_bind",
    "cache_reads",
    "cross_thread",
    "fuse_rows",
    "multi_level_tiling",
    "recompute",
    "split_reduction",
    "transpose",
]

"""The rules for GPUs. `space.py` gives their order."""

from registry.rules.gpu.auto_bind import auto_bind as auto_bind
from registry.rules.gpu.cache_reads import cache_reads as cache_reads
from registry.rules.gpu.cross_thread import cross_thread as cross_thread
from registry.rules.gpu.recompute import recompute as recompute
from registry.rules.gpu.rows import fuse_rows as fuse_rows
from registry.rules.gpu.split_reduction import split_reduction as split_reduction
from registry.rules.gpu.tiling import multi_level_tiling as multi_level_tiling
from registry.rules.gpu.transpose import transpose as transpose

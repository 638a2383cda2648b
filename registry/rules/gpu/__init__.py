"""The rules for GPUs. `space.py` gives their order.

Their preferred choices come from reasoning about the hardware, and not from timings.
"""

from registry.rules.gpu.auto_bind import auto_bind as auto_bind
from registry.rules.gpu.cache_reads import cache_reads as cache_reads
from registry.rules.gpu.cross_thread import cross_thread as cross_thread
from registry.rules.gpu.dot_products import dot_products as dot_products
from registry.rules.gpu.matrix_vector import matrix_vector as matrix_vector
from registry.rules.gpu.one_pass import one_pass as one_pass
from registry.rules.gpu.recompute import recompute as recompute
from registry.rules.gpu.rows import fuse_rows as fuse_rows
from registry.rules.gpu.split_reduction import split_reduction as split_reduction
from registry.rules.gpu.tensor_cores import (
    read_in_place as read_in_place,
    tensor_cores as tensor_cores,
)
from registry.rules.gpu.tiling import multi_level_tiling as multi_level_tiling
from registry.rules.gpu.transpose import transpose as transpose

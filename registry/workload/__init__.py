"""What is computed: tensor expressions, operators, text specs, and their canonical form."""

from registry.workload import ops, te
from registry.workload.canonical import CANONICAL_VERSION
from registry.workload.tensor import Tensor
from registry.workload.workload import Workload

__all__ = ["CANONICAL_VERSION", "Tensor", "Workload", "ops", "te"]

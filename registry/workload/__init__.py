"""What is computed: tensor expressions, operators, text specs, and their canonical form."""

from registry.workload import ops as ops, te as te
from registry.workload.tensor import Tensor as Tensor
from registry.workload.workload import Workload as Workload

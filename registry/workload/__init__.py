"""What is computed: tensor expressions, operators, text specs, and their canonical form.

Names are imported on first use, since running a saved model takes only the index expressions.
"""

from typing import TYPE_CHECKING

from registry import lazy

if TYPE_CHECKING:
    from registry.workload import ops as ops, te as te
    from registry.workload.tensor import Tensor as Tensor
    from registry.workload.workload import Workload as Workload

lazy.export(__name__, {"Tensor": "tensor", "Workload": "workload", "ops": "ops", "te": "te"})

"""The steps of a model that another runtime takes, because no kernel can be made of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from registry.workload import Tensor
from tuner.runtime.memory import Array

Runner: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class FallbackWarning(UserWarning):
    """Another runtime takes a whole model, and none of our kernels run."""


@dataclass(frozen=True, eq=False)
class ExternalStep:
    """Values go by name. It reads tensors, small arrays that may hold sizes, and as None what only
    that runtime understands. A dimension that first appears in its results takes their size."""

    name: str
    operator: str
    reason: str
    reads: Mapping[str, Tensor | Array | None]
    writes: Mapping[str, Tensor | None]
    node: Any  # The front end's own


class Runtime(Protocol):
    name: str
    may_take_all: bool  # Where that is faster than taking turns with our kernels.
    enforces_dims: bool  # Whether inputs that name the same dimension must agree on its size.

    def runner(
        self, steps: Sequence[ExternalStep], constants: Mapping[str, Array], results: Sequence[str]
    ) -> Runner:
        """A function from what the steps read, other than `constants`, to the named results."""

    def whole(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model's outputs, without any kernel of ours."""

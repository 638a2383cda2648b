"""What a model with external steps needs of the runtime that takes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

SIZE_OF = "size of "  # Starts the name of an empty input, whose last axis tells a dimension.

Runner: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class OtherRuntime(Protocol):
    name: str
    may_take_all: bool  # Whether it gives the same results for a whole call, if that is faster
    enforces_dims: bool  # Whether axes with one name must have one size there too

    def whole(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The outputs of the entire model."""

"""What a user may ask of a model, through any front end."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from registry.errors import ArgumentError

if TYPE_CHECKING:
    from tuner.graph.graph import Graph

PRECISIONS = ("int16", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class Wishes:
    """They are the arguments of `load_onnx`."""

    precision: str | None = None
    fallback: bool = False
    outputs: Sequence[str] | None = None
    skip_padding: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        precision, outputs = self.precision, self.outputs
        if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
            raise ArgumentError(
                f"precision is {', '.join(map(repr, PRECISIONS))}, or None for the model's own; "
                f"it is not {precision!r}"
            )
        for name in ("fallback", "skip_padding"):
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {value!r}")
        is_list = isinstance(outputs, list | tuple) and all(isinstance(x, str) for x in outputs)
        if outputs is not None and not (is_list and outputs):
            raise ArgumentError(f"outputs is a list of at least one name, not {outputs!r}")
        if (budget := self.max_error) is not None:
            if (
                isinstance(budget, bool)
                or not isinstance(budget, numbers.Real)
                or not 0 <= budget < 1
            ):
                raise ArgumentError(
                    f"max_error is a share from 0 to below 1, such as 0.02; it is not {budget!r}"
                )
            if precision:
                raise ArgumentError(
                    "give max_error or precision, not both: with max_error, a plan chooses the "
                    "precision of each layer"
                )

    @property
    def is_lossy(self) -> bool:
        return self.precision is not None or self.max_error is not None

    def of(self, graph: Graph) -> Graph:
        for name in (x for x in self.outputs or () if x not in graph.outputs):
            raise ArgumentError(
                f"there is no output {name!r}: there are {', '.join(graph.outputs)}"
            )
        outputs = {name: graph.outputs[name] for name in self.outputs or graph.outputs}
        return replace(
            graph,
            outputs=outputs,
            precision=self.precision,
            skip_padding=self.skip_padding,
            max_error=None if self.max_error is None else float(self.max_error),
        )

"""What a user may ask of a model, through any front end."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from registry.errors import ArgumentError

if TYPE_CHECKING:
    from tuner.graph.graph import Graph

PRECISIONS = ("int16", "bfloat16", "int8", "int4")
LOGITS = "logits"


@dataclass(frozen=True)
class Wishes:
    """They are the arguments of `load_onnx`."""

    precision: str | None = None
    fallback: bool = False
    outputs: Sequence[str] | None = None
    skip_padding: bool = False
    max_error: float | None = None
    last_logits: bool = False

    def __post_init__(self) -> None:
        precision, outputs = self.precision, self.outputs
        if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
            raise ArgumentError(
                f"precision is {', '.join(map(repr, PRECISIONS))}, or None for the model's own; "
                f"it is not {precision!r}"
            )
        for name in ("fallback", "skip_padding", "last_logits"):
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
        graph = replace(graph, outputs=outputs)
        return replace(
            _with_last_logits(graph) if self.last_logits else graph,
            precision=self.precision,
            skip_padding=self.skip_padding,
            max_error=None if self.max_error is None else float(self.max_error),
        )


def _with_last_logits(graph: Graph) -> Graph:
    """The passes then leave out all that only the other positions needed."""
    import numpy as np  # The commands read their options without these.

    from tuner.graph.builder import Builder
    from tuner.graph.operators.movement import Slice

    if LOGITS not in graph.outputs:
        raise ArgumentError(
            f"last_logits needs an output {LOGITS!r}: there are {', '.join(graph.outputs)}"
        )
    builder = Builder("last_logits", "last_logits")
    start, end, axis = (builder.constant(np.array([n])) for n in (-1, sys.maxsize, 1))
    last = builder.emit(Slice(), graph.outputs[LOGITS], start, end, axis)
    return replace(
        graph,
        nodes=(*graph.nodes, *builder.nodes()),
        constants={**graph.constants, **builder.constants},
        outputs={**graph.outputs, LOGITS: last},
    )

"""A model's identity, which is a workload of the `model` dialect."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass

from registry.errors import WorkloadError
from registry.workload.keys import digest
from registry.workload.validate import valid_name

_HEX = re.compile(r"[0-9a-f]{1,128}")


@dataclass(frozen=True)
class ModelKey:
    """`graph` is the structural hash of a model, and `weights` the digest of its constants."""

    name: str
    graph: str
    weights: str

    def __post_init__(self) -> None:
        valid_name(self.name, "a model")
        for what, given in (("graph", self.graph), ("weights", self.weights)):
            if not isinstance(given, str) or not _HEX.fullmatch(given):
                raise WorkloadError(f"the hash of a model's {what} must be hexadecimal digits")

    @property
    def hash(self) -> str:
        """Of the graph and the weights, under any name."""
        return digest(f"model {self.graph} {self.weights}")

    @property
    def family_hash(self) -> str:
        return graph_family(self.graph)

    @staticmethod
    def from_json(text: str) -> ModelKey:
        try:
            value = json.loads(text)
            parts = value["name"], value["graph"], value["weights"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise WorkloadError("a model needs a name, a graph and weights") from None
        return ModelKey(*parts)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


def graph_family(graph: str) -> str:
    """The family hash of every model with this graph. It needs no digest of the weights."""
    return digest(f"model {graph}")

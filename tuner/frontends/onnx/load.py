"""From an ONNX file to a model."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from registry.errors import ArgumentError, WorkloadError
from registry.target import host
from tuner.frontends.onnx.file import read_network
from tuner.frontends.onnx.importer import convert
from tuner.frontends.onnx.patterns import simplified
from tuner.graph.assemble import build_model, checked_sizes
from tuner.graph.errors import ModelError
from tuner.graph.model import Model


def load_onnx(path: str | os.PathLike[str], dims: Mapping[str, int] | None = None) -> Model:
    """The model in an ONNX file. `dims` fixes named dimensions; the others stay dynamic.

    Weights stay in their files until `compile` packs them.
    """
    return OnnxFile(path).model({} if dims is None else dims)


class OnnxFile:
    """A file that has been read, and gives its model at any sizes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"load_onnx takes the path of a file, not a {type(path).__name__}")
        host.require_linux()
        self.path = Path(path)
        with self._naming_the_file():
            self._network = simplified(read_network(self.path))
        self.dims = sorted({var.name for x in self._network.inputs.values() for var in x.dims})

    def model(self, dims: Mapping[str, int]) -> Model:
        sizes, fill = (
            checked_sizes(dims, self._network.dims),
            functools.partial(convert, self._network),
        )
        with self._naming_the_file():
            return build_model(self.path.stem, self._network.inputs, fill, sizes)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, WorkloadError) as error:
            raise ModelError(f"cannot load {str(self.path)!r}: {error}") from None
        except OSError as error:
            raise ModelError(f"cannot load {str(self.path)!r}: {error.strerror}") from None

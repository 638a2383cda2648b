"""From an ONNX file to a model: read, simplify, convert, fuse, and bind dimensions."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from registry.errors import ArgumentError, WorkloadError
from registry.target import host
from registry.workload import Tensor, Workload
from registry.workload.scalar.index import as_index
from tuner.frontends.onnx.file import Network, read_network
from tuner.frontends.onnx.importer import Graph, convert
from tuner.frontends.onnx.patterns import simplified
from tuner.graph.errors import ModelError
from tuner.graph.fusion import partition
from tuner.graph.model import Layer, Model, Source, Wiring
from tuner.graph.sizes import Sizes, bound
from tuner.graph.tensors import Weight, byte_size, extract, require_proportion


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
        with self._naming_the_file():
            return _model(self.path.stem, self._network, _checked(self._network, dims))

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, WorkloadError) as error:
            raise ModelError(f"cannot load {str(self.path)!r}: {error}") from None
        except OSError as error:
            raise ModelError(f"cannot load {str(self.path)!r}: {error.strerror}") from None


def _checked(network: Network, dims: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(dims, Mapping):
        raise ArgumentError(f"dims maps names to sizes, as in {{'batch': 1}}; it is not {dims!r}")
    known = sorted(network.dims.values())
    names = network.dims | {name: name for name in known}
    for name, size in dims.items():
        if name not in names:
            raise ArgumentError(
                f"the model has no dimension {name!r}. It has: {', '.join(known) or 'none'}."
            )
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 0:
            raise ArgumentError(
                f"{name} must be one whole number from 0 up, not {size!r}. To tune at several "
                "sizes, leave it dynamic and give them to tune."
            )
    return {names[name]: int(size) for name, size in dims.items()}


def _model(name: str, network: Network, sizes: Sizes) -> Model:
    # Binding last gives the very workloads that the dynamic model has at these sizes, so records
    # serve both. Only what cannot be followed symbolically is bound from the start.
    source = Source(network.inputs, sizes, functools.partial(_model, name, network))
    try:
        graph = convert(network, {})
        merged = dict(sizes)
        for dropped, kept in graph.same.items():
            if (size := merged.pop(dropped.name, None)) is not None and (var := as_index(kept).var):
                merged.setdefault(var.name, size)
        agreed = all(
            bound(kept, merged) == sizes[dropped.name]
            for dropped, kept in graph.same.items()
            if dropped.name in sizes
        )
        if agreed and all(need.holds(merged) for need in graph.requirements):
            return _assembled(name, graph, merged, source)
    except (ModelError, WorkloadError):
        if not sizes:
            raise
    return _assembled(name, convert(network, sizes), {}, source)


def _assembled(name: str, graph: Graph, sizes: Sizes, source: Source) -> Model:
    layers = []
    distinct: dict[tuple[Workload, tuple[str, ...]], Workload] = {}
    for stages in partition(list(graph.outputs.values())):
        workload, sources = extract(stages)
        key = (workload, workload.dims)
        main = stages[-1] if not workload.anchor.reducer else _heaviest(stages)
        label = graph.nodes.get(main, main.name)
        if key not in distinct:
            own = workload.bind(**{dim: sizes[dim] for dim in workload.dims if dim in sizes})
            distinct[key] = Workload(own.inputs, own.outputs, f"{_printable(name)}:{label}")
        layers.append(Layer(label, distinct[key], tuple(sources), stages[-1]))
    inputs, outputs = (
        {
            label: Tensor("", tuple(bound(size, sizes) for size in x.shape), x.dtype)
            for label, x in group.items()
        }
        for group in (graph.inputs, graph.outputs)
    )
    wiring = Wiring(graph.inputs, graph.outputs, sizes, tuple(dict.fromkeys(graph.requirements)))
    _require_room(layers)
    return Model(name, inputs, outputs, tuple(layers), wiring, source)


def _require_room(layers: Sequence[Layer]) -> None:
    """Each layer keeps its weights, and whatever it computes from them alone."""
    weights = [x for layer in layers for x in layer.sources if isinstance(x, Weight)]
    made = [stage for layer in layers for stage in layer.workload.stages if stage.constant]
    sizes = [byte_size(x) for x in (*weights, *made) if not x.dims]
    require_proportion(max(sizes, default=0), weights)
    require_proportion(sum(sizes), weights, times=4)


def _heaviest(stages: Sequence[Tensor]) -> Tensor:
    return max((stage for stage in stages if stage.reducer), key=lambda stage: len(stage.extents))


def _printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:80]

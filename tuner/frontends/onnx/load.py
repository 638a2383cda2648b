"""From an ONNX file to a model."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from registry.errors import ArgumentError, FallbackWarning, ModelError, WorkloadError
from registry.target import host
from tuner.frontends.onnx.file import Network, read_network
from tuner.frontends.onnx.importer import graph_of
from tuner.frontends.onnx.node import type_name
from tuner.frontends.onnx.weights import WeightFile
from tuner.graph.assemble import UnsupportedError, checked_sizes, model_of, with_sizes
from tuner.graph.define import define
from tuner.graph.graph import Fallback, Graph
from tuner.graph.model import Layer, Model
from tuner.graph.passes.order import run_passes
from tuner.graph.patterns import Pattern, pattern_of
from tuner.graph.phases import branches, phased
from tuner.graph.split import SplitModel
from tuner.graph.wishes import Wishes
from tuner.planning.manual import plannable

if TYPE_CHECKING:
    import onnx

_TRIAL_SIZES = (64, 1)  # At 1, everything broadcasts.

OnnxSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def load_onnx(
    source: OnnxSource | tuple[OnnxSource, OnnxSource],
    dims: Mapping[str, int] | None = None,
    precision: str | None = None,
    fallback: bool = False,
    *,
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    max_error: float | None = None,
    last_logits: bool = False,
) -> Model:
    """The model in an ONNX file, in its bytes or in a `ModelProto`. `dims` fixes named dimensions;
    the others stay dynamic. A pair is a decoder's two files: for the first call, and with a past.

    A `precision` of "int16", "bfloat16", "int8" or "int4" lowers that of products with weights.
    With `max_error`, `compile` takes the fastest stored plan whose error is within that.
    With `fallback`, ONNX Runtime runs the nodes that cannot be compiled.
    Only the named `outputs` are computed, and with `skip_padding` they may hold zeros where the
    mask says that a token is padding. With `last_logits`, the output `logits` is `logits[:, -1:]`.
    Weights stay in their files until `compile` packs them.
    """
    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error, last_logits)
    sizes = {} if dims is None else dims
    if isinstance(source, tuple | list) and len(source) == 2:
        return _of_pair(source, wishes, sizes)
    return OnnxFile(source, wishes).model(sizes)


def _of_pair(sources: Sequence[OnnxSource], wishes: Wishes, dims: Mapping[str, int]) -> Model:
    if wishes.fallback or wishes.outputs:
        raise ArgumentError("a pair of files takes neither fallback nor outputs: merge them first")
    first, later = (OnnxFile(source, wishes) for source in sources)
    sizes = checked_sizes(dims, first.spellings | later.spellings)
    start, step = (replace(x.graph({}), fixed=sizes) for x in (first, later))
    with later.naming_the_file():
        return plannable(phased(start, step, _plannable_model))


def _plannable_model(graph: Graph) -> Model:
    return plannable(model_of(graph))


class OnnxFile:
    """A file that has been read, and gives its model at any sizes."""

    def __init__(self, source: object, wishes: Wishes) -> None:
        host.require_linux()
        if hasattr(source, "SerializeToString"):
            source = source.SerializeToString()
        if isinstance(source, bytes | bytearray | memoryview):
            self._name, self._label = "model", "the model"
            file = functools.partial(WeightFile, bytes(source))
        elif isinstance(source, str | os.PathLike):
            self._name, self._label = Path(source).stem, repr(str(Path(source)))
            file = functools.partial(WeightFile, Path(source))
        else:
            raise ArgumentError(
                f"load_onnx takes a path, bytes or a ModelProto, not a {type(source).__name__}"
            )
        with self.naming_the_file():
            self._network = network = read_network(opened := file())
            lowered = wishes.is_lossy
            runtime = _onnx_runtime(network, opened, lowered) if wishes.fallback else None
            self._graph = wishes.of(graph_of(self._name, network, runtime))
        self.spellings, self.header = network.dims, network.header
        self.dims = sorted({var.name for x in network.inputs.values() for var in x.dims})

    def graph(self, dims: Mapping[str, int]) -> Graph:
        """As it was read, before any pass."""
        return replace(self._graph, fixed=checked_sizes(dims, self.spellings), memo={})

    def model(self, dims: Mapping[str, int]) -> Model:
        graph = self.graph(dims)
        with self.naming_the_file():
            try:
                two = branches(graph)
                model = plannable(phased(*two, _plannable_model) if two else model_of(graph))
            except UnsupportedError as error:
                raise ModelError("\n".join([str(error), *self._advice(graph, error)])) from None
            self._require_declared_types(model)
        steps = model.external_steps if isinstance(model, SplitModel) else []
        if steps and all(map(_only_copies, model.layers)):
            reasons = "; ".join(dict.fromkeys(f"{x.operator}: {x.reason}" for x in steps))
            message = (
                f"nothing in {self._label} is compiled, so ONNX Runtime runs it all. {reasons}"
            )
            warnings.warn(message, FallbackWarning, stacklevel=3)
        return model

    def _advice(self, graph: Graph, error: UnsupportedError) -> Iterator[str]:
        free = [name for name in self.dims if name not in graph.fixed]

        def helps(size: int) -> bool:
            trial = with_sizes(replace(graph, fixed=dict.fromkeys(free, size) | dict(graph.fixed)))
            return error.problems.keys().isdisjoint(define(run_passes(trial)).problems)

        if graph.fallback is None:
            may_help = free and not any(x.endswith("not supported") for x in error.problems)
            if may_help and any(map(helps, _TRIAL_SIZES)):
                example = ", ".join(f"{name!r}: 1" for name in free)
                yield f"Fixing its dimensions may help: load_onnx(path, dims={{{example}}})."
            yield "With fallback=True, or --fallback, ONNX Runtime runs such parts."

    def _require_declared_types(self, model: Model) -> None:
        for output in self._network.header.graph.output:
            declared, x = output.type.tensor_type.elem_type, model.outputs.get(output.name)
            if declared and x is not None and type_name(declared) != x.dtype:
                raise ModelError(
                    f"it declares its output {output.name!r} as {type_name(declared)}, "
                    f"but its nodes make that {x.dtype}"
                )

    @contextlib.contextmanager
    def naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, WorkloadError) as error:
            raise ModelError(f"cannot load {self._label}: {error}") from error.__cause__
        except OSError as error:
            raise ModelError(f"cannot load {self._label}: {error.strerror}") from None


def _only_copies(layer: Layer) -> bool:
    return all(pattern_of(stage) is Pattern.COPY for stage in layer.workload.stages)


def _onnx_runtime(network: Network, file: WeightFile, lowered: bool) -> Fallback:
    from tuner.frontends.onnx.fallback import OnnxRuntime  # It imports all of onnx.

    return OnnxRuntime(network, file, lowered)

"""A stand-in for ONNX Runtime's `InferenceSession`. A saved model is spared the compiler."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from registry.target import MAX_THREADS, Target
from tuner.build.loading import load
from tuner.runtime.program import Argument
from tuner.serving.archive import is_archive
from tuner.serving.containers import PRESENT, SHAPES, containers_among
from tuner.serving.inputs import among

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_ELEMENTS = {"float32": "float", "float64": "double"}  # The others have NumPy's names.
_RUNTIME_ONLY = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


@dataclass(frozen=True)
class NodeArg:
    """A size is a number, a dimension's name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """Takes an ONNX file, its bytes or a saved model. Schedules and plans come from `db`, and from
    any open `dispatch` block. Other keywords are those of `load_onnx`.

    Of ONNX Runtime's `sess_options`, only the thread count means anything here. It runs on the CPU
    unless `target` says otherwise, or `providers` allows only CUDA.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: object = None,
        *,
        db: Any = None,
        target: Target | str | None = None,
        **options: Any,
    ) -> None:
        path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_path, self._sess_options = path, sess_options  # Optimum reads the first.
        self._header: Any = None
        options = {name: x for name, x in options.items() if name not in _RUNTIME_ONLY}
        threads = min(getattr(sess_options, "intra_op_num_threads", 0), MAX_THREADS)
        with _dispatch(db):
            if path and os.path.isfile(path) and is_archive(Path(path)):
                self.compiled = _loaded(path, threads, target, options)
            else:
                machine = _target(target, providers, threads)
                self.compiled, self._header = _compiled(path_or_bytes, machine, options)
        inputs, outputs = self.compiled.arguments
        self._inputs, self._outputs = {x.name: x for x in inputs}, {x.name: x for x in outputs}
        self._names = dict.fromkeys(_wholes(self._outputs))
        containers = containers_among(self._inputs)
        self._sequences = {name for name in containers if name + SHAPES in self._inputs}
        self._scalars = [x.name for x in inputs if not x.shape]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or else all, in that order."""
        names = output_names or self._names
        among(self._names, dict.fromkeys(names))
        if isinstance(input_feed, Mapping) and (
            self._scalars or list in map(type, input_feed.values())
        ):
            input_feed = {name: self._as_array(name, x) for name, x in input_feed.items()}
        results = self.compiled(input_feed)
        return [results[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        return _described(self._inputs, self._header.graph.input if self._header else ())

    def get_outputs(self) -> list[NodeArg]:
        return _described(self._outputs, self._header.graph.output if self._header else ())

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None is: weights are packed when the model is compiled."""
        return []

    def get_providers(self) -> list[str]:
        return [_PROVIDERS[self.compiled.target.kind]]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        """Those that it was given, if any."""
        return self._sess_options

    def disable_fallback(self) -> None:
        """It never changes its provider after a failure, so there is nothing to turn off."""

    def get_modelmeta(self) -> ModelMetadata:
        """A saved model has none."""
        if (model := self._header) is None:
            return ModelMetadata()
        return ModelMetadata(
            *(model.producer_name, model.graph.name, model.domain, model.doc_string),
            *(model.graph.doc_string, model.model_version),
            {x.key: x.value for x in model.metadata_props},
        )

    def _as_array(self, name: str, value: Any) -> Any:
        """ONNX Runtime takes nested lists for a tensor, and a vector of one for a scalar."""
        if type(value) is list and name in self._inputs and name not in self._sequences:
            dtype = self._inputs[name].dtype
            try:
                value = np.array(value, dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise ArgumentError(f"input {name!r} is no tensor of {dtype}: {error}") from None
        is_single = name in self._scalars and getattr(value, "shape", None) == (1,)
        return value.reshape(()) if is_single else value


def _dispatch(db: Any) -> contextlib.AbstractContextManager[object]:
    if db is None:
        return contextlib.nullcontext()
    from registry.dispatch import dispatch

    return dispatch(db)


def _target(given: Target | str | None, providers: Sequence[Any] | None, threads: int) -> Target:
    names = [x if isinstance(x, str) else x[0] for x in providers or ()]
    target = Target.parse(given or ("cuda" if names == [_PROVIDERS["cuda"]] else "cpu"))
    return replace(target, threads=threads) if threads > 0 and not target.is_gpu else target


def _loaded(path: str, threads: int, target: object, options: Mapping[str, Any]) -> Any:
    if settled := [*options, *["target"] * (target is not None)]:
        raise ArgumentError(
            f"{path!r} is a saved model, so its {', '.join(settled)} cannot be chosen any more"
        )
    run = load(path)
    if threads > 0:
        run.limit_threads(threads)
    return run


def _compiled(source: Any, target: Target, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """With the file's own description of itself."""
    from tuner.build.compile import compile
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.graph.wishes import Wishes

    wishes = {name: x for name, x in options.items() if name != "dims"}
    for name in wishes.keys() - Wishes.__dataclass_fields__.keys():
        known = ", ".join(["db", "target", "dims", *Wishes.__dataclass_fields__])
        raise ArgumentError(f"InferenceSession has no option {name!r}: it has {known}")
    file = OnnxFile(source, Wishes(**wishes))
    return compile(file.model(options.get("dims") or {}), target), file.header


def _described(arguments: Mapping[str, Argument], declared: Sequence[Any]) -> list[NodeArg]:
    """Sizes that may change have the names that the file gives them."""
    types = {x.name: x.type.optional_type.elem_type for x in declared}
    types |= {x.name: x.type for x in declared if x.type.HasField("tensor_type")}
    shapes = {name: x.tensor_type.shape.dim for name, x in types.items()}

    def size(x: Argument, axis: int) -> int | str | None:
        if isinstance(own := x.shape[axis], int):
            return own
        dims = shapes.get(x.name, ())
        return (dims[axis].dim_param or None) if len(dims) == len(x.shape) else str(own)

    def described(x: Argument) -> NodeArg:
        kind = f"tensor({_ELEMENTS.get(x.dtype, x.dtype)})"
        shape = [size(x, axis) for axis in range(len(x.shape))]
        if x.name + SHAPES in arguments:
            kind, shape = f"seq({kind})", []
        return NodeArg(
            x.name, f"optional({kind})" if x.name + PRESENT in arguments else kind, shape
        )

    return [described(arguments[name]) for name in _wholes(arguments)]


def _wholes(names: Mapping[str, Argument]) -> list[str]:
    """Without the further parts of sequences and optionals."""
    parts = {name + suffix for name in containers_among(names) for suffix in (SHAPES, PRESENT)}
    return [name for name in names if name not in parts]

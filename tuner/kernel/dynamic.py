"""One kernel for every size of a workload: a few compiled variants, chosen by the call's shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from registry.dispatch import Resolution
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.kernel import sizes as sizing
from tuner.kernel.constants import checked_constants
from tuner.kernel.kernel import Kernel
from tuner.kernel.selection import Selection
from tuner.kernel.sizes import label
from tuner.runtime.arguments import ordered_inputs, signature
from tuner.runtime.constants import Constants
from tuner.runtime.device import Module
from tuner.runtime.program import Code, Sizes

_T = TypeVar("_T")


class DynamicKernel:
    """Called as a `Kernel` is. The inputs' shapes give the sizes, and no call compiles."""

    def __init__(self, selection: Selection, codes: Sequence[Code], constants: Constants) -> None:
        self._selection, self._task = selection, selection.task
        self._backend = backend_for(target := self._task.target)
        held: dict[Any, Any] = {}
        self.modules = tuple(self._backend.load(code, target, constants, held) for code in codes)
        self._run = self.modules[0].code.program.run
        self._calls: dict[object, Callable[..., Any]] = {}
        self._kernels: dict[object, Kernel] = {}

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        try:
            call = self._calls[tuple([array.shape for array in inputs])]
        except (AttributeError, KeyError, TypeError):
            call = None
        return (call or self._call_for(inputs, keywords))(*inputs, **keywords)

    def at(self, /, **sizes: int) -> Kernel:
        """An ordinary kernel for these sizes, which shares this one's code and constants."""
        key = tuple((name, type(size), size) for name, size in sizes.items())
        if all(kind is int for _, kind, _ in key) and (known := self._kernels.get(key)):
            return known
        resolution = self.resolution_for(**sizes)
        sizes = {name: int(size) for name, size in sizes.items()}
        kernel = Kernel(resolution.schedule, self._module_for(sizes), sizes, resolution)
        return self._remember(self._kernels, key, kernel)

    def resolution_for(self, /, **sizes: int) -> Resolution:
        """The schedule that runs at these sizes, and where it came from."""
        sizing.bind(self.workload, sizes)
        return self._selection.resolution_for({name: int(size) for name, size in sizes.items()})

    def with_constants(self, constants: Mapping[str, object]) -> DynamicKernel:
        """The same code over other values of the same constants."""
        arrays = checked_constants(self.workload, self._task.target, constants)
        return DynamicKernel(self._selection, [module.code for module in self.modules], arrays)

    @property
    def workload(self) -> Workload:
        return self._task.workload

    @property
    def samples(self) -> list[dict[str, int]]:
        """The sizes that the variants were made for. Empty if one schedule serves them all."""
        return [dict(sizes) for sizes in self._selection.selector.samples if sizes]

    @property
    def source(self) -> str:
        """The LLVM IR or CUDA C of each variant."""
        serving: dict[str, list[str]] = {}
        for sizes, module in zip(self._selection.selector.samples, self.modules, strict=True):
            serving.setdefault(module.code.program.source, []).append(label(sizes) or "every size")
        mark = self._backend.comment
        return "\n".join(
            f"{mark} For {'; '.join(sizes)}\n{text}" for text, sizes in serving.items()
        )

    @property
    def resolution(self) -> NoReturn:
        example = ", ".join(f"{name}=..." for name in self.workload.dims)
        raise AttributeError(
            f"a dynamic kernel has one for each size: use resolution_for({example})"
        )

    def __repr__(self) -> str:
        sides = f"({signature(self._run.inputs)}) -> ({signature(self._run.outputs)})"
        return f"<DynamicKernel {self.workload.name}{sides} for '{self._task.target}'>"

    __reduce__ = Kernel.__reduce__

    def _call_for(
        self, args: Sequence[object], keywords: Mapping[str, object]
    ) -> Callable[..., Any]:
        run = self._run
        named = {name: value for name, value in keywords.items() if name != "out"}
        values = zip(ordered_inputs(run, args, named), run.inputs, strict=True)
        shapes = tuple(self._backend.shape_of(*pair) for pair in values)
        if call := self._calls.get(shapes):
            return call
        sizes = sizing.infer(run.dims, run.inputs, shapes)
        sizing.require_defined(self.workload, sizes)
        return self._remember(self._calls, shapes, self._module_for(sizes).entry(sizes))

    def _remember(self, known: dict[object, _T], key: object, value: _T) -> _T:
        if len(known) >= self._backend.ready_sizes:
            known.clear()  # Atomic, unlike dropping the oldest, so callers need no lock.
        known[key] = value
        return value

    def _module_for(self, sizes: Sizes) -> Module:
        return self.modules[self._selection.choose(sizes, every_miss=True)]

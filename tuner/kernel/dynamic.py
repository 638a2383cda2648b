"""One kernel for every size of a workload: a few compiled variants, chosen by the call's shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from registry.dispatch import Resolution
from registry.dispatch.resolution import Kind
from registry.schedule import Task, replay
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.backends.protocol import Module
from tuner.kernel import sizes as sizing
from tuner.kernel.code import code_of
from tuner.kernel.constants import checked_constants
from tuner.kernel.kernel import Kernel
from tuner.kernel.samples import LateMisses, Sample, at_sizes, resolve_samples
from tuner.kernel.sizes import label
from tuner.kernel.variants import Choice, reconcile
from tuner.runtime.arguments import ordered_inputs, signature
from tuner.runtime.program import Sizes

_T = TypeVar("_T")


class _Variant(NamedTuple):
    """The code that serves the sizes nearest to its sample's. `origin` lent it its steps."""

    sample: Sample
    origin: Sample
    choice: Choice
    module: Module

    @property
    def kind(self) -> Kind:
        """What its answer is at any size but the one that it was made for."""
        answer = self.origin.resolution
        if answer.record is not None and not answer.task.workload.dims:
            return "shared"
        return "default" if self.choice.how == "refitted" else answer.kind


class DynamicKernel:
    """Called as a `Kernel` is. The inputs' shapes give the sizes, and no call compiles."""

    def __init__(self, task: Task, variants: Sequence[_Variant], misses: LateMisses | None) -> None:
        self._task, self._variants, self._misses = task, variants, misses
        self._backend = backend_for(task.target)
        self.modules = tuple(variant.module for variant in variants)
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
        kernel = Kernel(resolution.schedule, self.modules[self.choose(sizes)], sizes, resolution)
        return self._remember(self._kernels, key, kernel)

    def resolution_for(self, /, **sizes: int) -> Resolution:
        """The schedule that runs at these sizes, and where it came from."""
        workload = sizing.bind(self.workload, sizes)
        sizes = {name: int(sizes[name]) for name in self.workload.dims}
        variant = self._variants[self._nearest(sizes)]
        answer = variant.origin.resolution
        task = at_sizes(self._task, workload, sizes)
        schedule = replay(workload, task.target, variant.choice.trace)
        if variant.choice.how == "kept" and answer.task.workload == workload:
            return answer
        kind = variant.kind
        notes = (*_provenance(variant), *(answer.notes if answer.missed else ()))
        record, source = (None, None) if kind == "default" else (answer.record, answer.source)
        missed = kind == "default"
        return Resolution(
            kind, task, schedule, record, source, nearest=answer.nearest, missed=missed, notes=notes
        )

    def with_constants(self, constants: Mapping[str, object]) -> DynamicKernel:
        """The same code over other values of the same constants."""
        target, load = self._task.target, self._backend.load
        arrays = checked_constants(self.workload, target, constants)
        held: dict[Any, Any] = {}
        variants = [
            v._replace(module=load(v.module.code, target, arrays, held)) for v in self._variants
        ]
        return DynamicKernel(self._task, variants, self._misses)

    @property
    def workload(self) -> Workload:
        return self._task.workload

    @property
    def samples(self) -> list[dict[str, int]]:
        """The sizes that the variants were made for. Empty if one schedule serves them all."""
        return [dict(variant.sample.sizes) for variant in self._variants if variant.sample.sizes]

    @property
    def source(self) -> str:
        """The LLVM IR or CUDA C of each variant."""
        serving: dict[str, list[str]] = {}
        for variant in self._variants:
            sizes = label(variant.sample.sizes) or "every size"
            serving.setdefault(variant.module.code.program.source, []).append(sizes)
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
        return self._remember(self._calls, shapes, self.modules[self.choose(sizes)].entry(sizes))

    def _remember(self, known: dict[object, _T], key: object, value: _T) -> _T:
        if len(known) >= self._backend.ready_sizes:
            known.clear()  # Atomic, unlike dropping the oldest, so callers need no lock.
        known[key] = value
        return value

    def choose(self, sizes: Sizes) -> int:
        """Which of `modules` is to run at these valid sizes. If that is a miss, it is reported."""
        position = self._nearest(sizes)
        if self._misses and self._variants[position].kind == "default":
            self._misses.report(
                lambda: self.resolution_for(**{d: sizes[d] for d in self._run.dims})
            )
        return position

    def _nearest(self, sizes: Sizes) -> int:
        gaps = [sizing.distance(variant.sample.sizes, sizes) for variant in self._variants]
        return gaps.index(min(gaps))


def build_dynamic(
    task: Task, constants: Mapping[str, object] | None, resolution: Resolution | None = None
) -> DynamicKernel:
    """Compile the variants that dispatch suggests, or only the schedule of `resolution`."""
    target = task.target
    arrays = checked_constants(task.workload, target, constants)
    samples, misses = ([Sample({}, resolution)], None) if resolution else resolve_samples(task)
    held: dict[Any, Any] = {}
    variants = []
    for sample, choice in zip(samples, reconcile(task, samples, arrays), strict=True):
        code = code_of(replay(task.workload, target, choice.trace), arrays)
        module = backend_for(target).load(code, target, arrays, held)
        variants.append(_Variant(sample, samples[choice.origin], choice, module))
    return DynamicKernel(task, variants, misses)


def _provenance(variant: _Variant) -> list[str]:
    if not variant.sample.sizes:
        return []
    notes = [f"The dynamic kernel's variant for {label(variant.sample.sizes)} runs at this size."]
    origin = f"the schedule for {label(variant.origin.sizes)}"
    if variant.choice.how == "borrowed":
        notes.append(f"It is {origin}, since the variants share one packed layout.")
    elif variant.choice.how == "refitted":
        notes.append(f"It is {origin}, refitted to hold at every size with one packed layout.")
    return notes

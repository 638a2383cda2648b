"""One kernel for every size of a workload: a few compiled variants, chosen by the call's shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from registry.dispatch import Resolution
from registry.dispatch.resolution import Kind
from registry.schedule import Schedule, Task, replay
from registry.workload import Workload
from tuner.kernel import sizes as sizing
from tuner.kernel.build import CpuVariant, checked_constants
from tuner.kernel.kernel import Kernel
from tuner.kernel.samples import LateMisses, Sample, at_sizes, resolve_samples
from tuner.kernel.sizes import Sizes, label
from tuner.kernel.variants import Choice, reconcile
from tuner.runtime import jit
from tuner.runtime.arguments import ordered_inputs, signature
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Function

_T = TypeVar("_T")


class SizedCode(Protocol):
    """One schedule's code for every size, with its constants: a `CpuVariant` or a `CudaVariant`."""

    function: Function
    source: str
    comment: str  # What starts one in that source.
    most_sizes: int  # How many calls are worth keeping ready.

    def with_constants(self, constants: dict[str, Array], held: dict[Any, Any]) -> SizedCode: ...

    def shape_of(self, value: object, argument: Argument) -> tuple[int, ...]: ...

    def entry(self, sizes: Sizes) -> Callable[..., Any]: ...

    def kernel(self, sizes: Sizes, resolution: Resolution) -> Kernel: ...


class _Variant(NamedTuple):
    """The code that serves the sizes nearest to its sample's. `origin` lent it its steps."""

    sample: Sample
    origin: Sample
    choice: Choice
    code: SizedCode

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
        self._run = variants[0].code.function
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
        return self._remember(
            self._kernels, key, self._to_run(sizes).code.kernel(sizes, resolution)
        )

    def resolution_for(self, /, **sizes: int) -> Resolution:
        """The schedule that runs at these sizes, and where it came from."""
        workload = sizing.bind(self.workload, sizes)
        sizes = {name: int(sizes[name]) for name in self.workload.dims}
        variant = self._nearest(sizes)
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
        arrays = checked_constants(self.workload, constants)
        held: dict[Any, Any] = {}
        variants = [v._replace(code=v.code.with_constants(arrays, held)) for v in self._variants]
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
            serving.setdefault(variant.code.source, []).append(sizes)
        mark = self._variants[0].code.comment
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
        shapes = tuple(self._variants[0].code.shape_of(*pair) for pair in values)
        if call := self._calls.get(shapes):
            return call
        sizes = sizing.infer(run.dims, run.inputs, shapes)
        sizing.require_defined(self.workload, sizes)
        return self._remember(self._calls, shapes, self.entry_at(sizes))

    def entry_at(self, sizes: Sizes) -> Callable[..., Any]:
        """The native call for sizes that are known to be valid. Unlike `at`, it replays nothing."""
        return self._to_run(sizes).code.entry(sizes)

    def _remember(self, known: dict[object, _T], key: object, value: _T) -> _T:
        if len(known) >= self._variants[0].code.most_sizes:
            known.clear()  # Atomic, unlike dropping the oldest, so callers need no lock.
        known[key] = value
        return value

    def _to_run(self, sizes: Sizes) -> _Variant:
        variant = self._nearest(sizes)
        if self._misses and variant.kind == "default":
            self._misses.report(
                lambda: self.resolution_for(**{d: sizes[d] for d in self._run.dims})
            )
        return variant

    def _nearest(self, sizes: Sizes) -> _Variant:
        return min(self._variants, key=lambda variant: sizing.distance(variant.sample.sizes, sizes))


def build_dynamic(
    task: Task, constants: Mapping[str, object] | None, resolution: Resolution | None = None
) -> DynamicKernel:
    """Compile the variants that dispatch suggests, or only the schedule of `resolution`."""
    make: Callable[[Schedule, dict[str, Array], dict[Any, Any]], SizedCode]
    if task.target.kind == "cuda":
        from tuner.backends.cuda.caller import (  # The CPU does not pay for this.
            CudaVariant,
            host_copies,
        )

        make, arrays = CudaVariant, host_copies(task.workload, constants)
    else:
        jit.require_runnable(task.target)
        make, arrays = CpuVariant.of, checked_constants(task.workload, constants)
    samples, misses = ([Sample({}, resolution)], None) if resolution else resolve_samples(task)
    held: dict[Any, Any] = {}
    variants = []
    for sample, choice in zip(samples, reconcile(task, samples, arrays), strict=True):
        code = make(replay(task.workload, task.target, choice.trace), arrays, held)
        variants.append(_Variant(sample, samples[choice.origin], choice, code))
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

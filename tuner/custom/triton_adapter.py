"""`tuner.triton_autotune`, in the place of `triton.autotune`. It imports no Triton itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from registry.dispatch import context
from registry.errors import ArgumentError
from tuner.custom import arrays
from tuner.custom.space import Space
from tuner.custom.tunable import Tunable, source_digest

# Trials run on copies and have their own timer, so these have nothing left to do.
_NEEDLESS = (
    "reset_to_zero restore_value warmup rep use_cuda_graph do_bench cache_results".split()  # noqa: SIM905
)


def triton_autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    version: object = None,
    tolerance: float | None = None,
    **others: Any,
) -> Callable[[Any], TritonKernel]:
    """A launch takes its configuration from the open dispatch blocks, and never tunes by itself.

    The key is the values of the arguments that `key` names, and the tensors' dtypes.
    """
    if unknown := [name for name in others if name not in _NEEDLESS]:
        raise ArgumentError(f"triton_autotune has no option {unknown[0]!r}")
    prune = (prune_configs_by or {}).get("early_config_prune")
    return lambda kernel: TritonKernel(kernel, configs, key, prune, reference, version, tolerance)


class TritonKernel(Tunable):
    """`kernel[grid](…)` launches it. `tune`, `resolve` and `commit` take `grid=` too."""

    def __init__(
        self,
        kernel: Any,
        configs: Sequence[Any],
        key: Sequence[str],
        prune: Callable[..., Any] | None,
        reference: Callable[..., Any] | None,
        version: object,
        tolerance: float | None,
    ) -> None:
        self.fn, self.arg_names, self.configs, self._prune = (
            kernel,
            kernel.arg_names,
            configs,
            prune,
        )
        if unknown := [name for name in key if name not in self.arg_names]:
            raise ArgumentError(f"the key names {unknown[0]!r}, which the kernel does not take")
        hooks = [(x.all_kwargs(), x.pre_hook) for x in configs if x.pre_hook]
        source = kernel
        while hasattr(source, "fn"):  # Past `triton.heuristics` and `triton.jit`
            source = source.fn

        def launch(*args: Any, grid: Any, **keywords: Any) -> Any:
            for config, hook in hooks:
                if config.items() <= keywords.items():
                    hook(self._named(args, keywords))
            return kernel.run(*args, grid=grid, warmup=False, **keywords)

        def key_of(*args: Any, **keywords: Any) -> dict[str, Any]:
            named = self._named(args, keywords)
            given: Any = filter(arrays.is_array, map(named.get, self.arg_names))
            dtypes = [str(x.dtype) for x in given]
            return {"dtypes": dtypes, **{name: named.get(name) for name in key}}

        def judge(*args: Any, grid: Any, **keywords: Any) -> Any:
            return reference and reference(*args, **keywords)

        own = source_digest(source) if version is None else str(version)
        space = Space([config.all_kwargs() for config in configs])
        super().__init__(
            launch, source.__name__, own, space, judge if reference else None, key_of, tolerance
        )

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        if self._prune and context.memo.get() is None:
            keywords = self._space_for(args, keywords).default | keywords
            return self._function(*args, grid=grid, **keywords)
        return self(*args, grid=grid, **keywords)

    def _space_for(self, args: Any, keywords: Mapping[str, Any]) -> Space:
        if self._prune is None:
            return self._space
        kept = self._prune(list(self.configs), self._named(args, {}), **keywords)
        return Space([config.all_kwargs() for config in kept])

    def _named(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.arg_names, args, strict=False)), **keywords}

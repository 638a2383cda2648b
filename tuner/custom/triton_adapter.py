"""`tuner.triton_autotune`, in the place of `triton.autotune`."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from registry.dispatch import context
from registry.dispatch.resolution import Config
from registry.errors import ArgumentError
from registry.store import Registry
from registry.workload.custom import canonical
from tuner.custom import arrays
from tuner.custom.dependencies import source_digest
from tuner.custom.search import CustomResult
from tuner.custom.space import Space
from tuner.custom.tunable import Tunable

# Trials have their own timer, and the registry is their cache.
_NEEDLESS = ("warmup", "rep", "use_cuda_graph", "do_bench", "cache_results")


@dataclass(frozen=True)
class _Options:
    key: Sequence[str]
    prune: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Callable[..., Any] | None
    post_hook: Callable[..., Any] | None
    reference: Callable[..., Any] | None


def triton_autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    version: object = None,
    tolerance: float | None = None,
    **others: Any,
) -> Callable[[Any], TritonKernel]:
    """A launch takes its configuration from the open dispatch blocks, and never tunes by itself.

    The key is the values of the arguments that `key` names, and the tensors' dtypes. Pruning,
    hooks, `reset_to_zero`, `warmup` and `best_config` work as in Triton. `restore_value` is not
    needed, since trials run on copies.
    """
    if unknown := [name for name in others if name not in _NEEDLESS]:
        raise ArgumentError(f"triton_autotune has no option {unknown[0]!r}")
    given = list(configs) or [importlib.import_module("triton").Config({})]
    names = list(reset_to_zero or ()), list(restore_value or ())
    options = _Options(key, prune_configs_by or {}, *names, pre_hook, post_hook, reference)
    return lambda kernel: TritonKernel(kernel, given, options, version, tolerance)


class TritonKernel(Tunable):
    """`kernel[grid](…)` launches it. `tune`, `resolve` and `commit` take `grid=` too."""

    best_config: Any  # That of the latest launch

    def __init__(
        self,
        kernel: Any,
        configs: list[Any],
        options: _Options,
        version: object,
        tolerance: float | None,
    ) -> None:
        self.fn, self.arg_names, self.configs = kernel, kernel.arg_names, configs
        self.keys, self._options = options.key, options
        for option in ("key", "reset_to_zero", "restore_value"):
            if unknown := [x for x in getattr(options, option) if x not in self.arg_names]:
                raise ArgumentError(
                    f"{option} names {unknown[0]!r}, which the kernel does not take"
                )
        self.base_fn, self._wrappers = kernel, []
        while hasattr(self.base_fn, "fn"):  # Past `triton.heuristics` and `triton.jit`
            self._wrappers.append(self.base_fn)
            self.base_fn = self.base_fn.fn
        self._by_values: dict[str, Any] = {}
        reference = options.reference

        def launch(*args: Any, grid: Any, **keywords: Any) -> Any:
            return kernel.run(*args, grid=grid, **{"warmup": False, **keywords})

        def key_of(*args: Any, **keywords: Any) -> dict[str, Any]:
            named = self._named(args, keywords)
            given: Any = filter(arrays.is_array, map(named.get, self.arg_names))
            dtypes = [str(x.dtype) for x in given]
            return {"dtypes": dtypes, **{name: named.get(name) for name in options.key}}

        def judge(*args: Any, grid: Any, **keywords: Any) -> Any:
            return reference and reference(*args, **keywords)

        own = source_digest(self.base_fn) if version is None else str(version)
        name, space = self.base_fn.__name__, self._space_of(configs)
        super().__init__(launch, name, own, space, reference and judge, key_of, tolerance)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        """With `warmup`, it compiles what a launch would get, and runs nothing."""
        keywords["grid"] = grid
        if context.memo.get() is None:
            config = self._space_for(args, keywords).default if self._options.prune else None
            launch = self._default if config is None else self._configured(config)
        elif warmup:
            call = self._task_for(args, keywords, None)
            launch = self._configured(self._resolve(call, args, keywords, False).config)
        else:
            return self(*args, **keywords)
        return launch(*args, warmup=warmup, **keywords)

    def warmup(self, /, *args: Any, **keywords: Any) -> list[Any]:
        """Compile every configuration that pruning leaves."""
        kept = self._pruned(args, keywords)
        return [self.fn.warmup(*args, **keywords, **config.all_kwargs()) for config in kept]

    def _configured(self, config: Config) -> Callable[..., Any]:
        own = self._by_values.get(canonical(config))

        def launch(*args: Any, **keywords: Any) -> Any:
            keywords = {**config, **keywords}
            found = own or self._by_values.get(canonical(self._config_among(keywords)))
            if found is not None:
                self.best_config = found
                if found.pre_hook is not None:
                    found.pre_hook(self._named(args, keywords))
            return self._function(*args, **keywords)

        return launch

    def _timed(self, config: Config) -> Callable[..., Any]:
        """The decorator's hooks surround timed launches alone, as they do in Triton."""
        launch, options = self._configured(config), self._options
        if not (options.pre_hook or options.post_hook):
            return launch

        def hooked(*args: Any, **keywords: Any) -> Any:
            named, failure = self._named(args, {**config, **keywords}), None
            if options.pre_hook:
                options.pre_hook(named)
            try:
                return launch(*args, **keywords)
            except Exception as error:
                failure = error
                raise
            finally:
                if options.post_hook:
                    options.post_hook(named, exception=failure)

        return hooked

    def _tune_a_miss(
        self, args: Any, keywords: Mapping[str, Any], db: Registry, **budget: Any
    ) -> CustomResult:
        """Triton resets the caller's own arguments between tuning and the launch."""
        result = super()._tune_a_miss(args, keywords, db, **budget)
        named = self._named(args, {**keywords, **(result.config or {})})
        if result.new_trials > 1 and self._options.pre_hook:
            self._options.pre_hook(named, reset_only=True)
        elif result.new_trials > 1:
            for name in self._options.reset_to_zero:
                if named[name] is not None:
                    named[name].zero_()
        return result

    def _sources(self) -> tuple[object, list[object], object]:
        hooks = dict.fromkeys(config.pre_hook for config in self.configs if config.pre_hook)
        heuristics = (getattr(wrapper, "values", None) for wrapper in self._wrappers)
        running = [self.base_fn, *filter(None, heuristics), *hooks]
        return self.base_fn, running, self._options.reference

    def _space_for(self, args: Any, keywords: Mapping[str, Any]) -> Space:
        if not self._options.prune or len(self.configs) == 1:
            return self._space
        return self._space_of(self._pruned(args, {"warmup": False, **keywords}))

    def _space_of(self, configs: Sequence[Any]) -> Space:
        self._by_values |= {canonical(x.all_kwargs()): x for x in reversed(configs)}
        return Space([config.all_kwargs() for config in configs])

    def _pruned(self, args: Any, keywords: Mapping[str, Any]) -> list[Any]:
        # A pruner may adjust configurations, and one call's adjustments must not reach the next.
        kept = list(map(copy.copy, self.configs))
        for config in kept:
            config.kwargs = dict(config.kwargs)
        options, named = self._options.prune, self._named(args, {})
        if early := options.get("early_config_prune"):
            kept = list(early(kept, named, **keywords) or ())
        if not kept:
            raise ArgumentError(f"early_config_prune leaves {self._name} no configuration")
        most = options.get("top_k", 1.0)
        most = max(int(len(kept) * most), 1) if isinstance(most, float) and most <= 1 else most
        if (model := options.get("perf_model")) and len(kept) > most:
            kept.sort(key=lambda x: model(**{**named, **keywords, **x.all_kwargs()}))
            del kept[most:]
        return kept

    def _config_among(self, keywords: Mapping[str, Any]) -> Config:
        return {name: x for name, x in keywords.items() if name in self._space.names}

    def _named(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.arg_names, args, strict=False)), **keywords}

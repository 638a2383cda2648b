"""Decides which layers see only the kept tokens, and adds those that gather and scatter them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.workload import Tensor, Workload, te
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import loads
from registry.workload.scalar.index import Extent, Var, as_extent, product
from registry.workload.tensor import define
from tuner.graph.model import Layer, Model
from tuner.graph.passes.padding.axes import Axes, Role, Roles, Tokens
from tuner.graph.passes.padding.kernels import KEPT_BATCH, KEPT_LENGTH, Usage, restricted, usage_of
from tuner.graph.passes.padding.masks import Mask, Masks
from tuner.graph.passes.padding.spans import Spans
from tuner.graph.passes.partition import partition
from tuner.graph.patterns import Pattern, pattern_of
from tuner.graph.sizes import Shape
from tuner.graph.tensors import Weight, axis_keys, extract, storage
from tuner.serving.blueprint import BEFORE, SEQUENCE, START

_PRODUCTS = (Pattern.MATRIX_PRODUCT, Pattern.BATCHED_PRODUCT)


class Trimmed(NamedTuple):
    """A layer on the kept tokens: on those of `each` sequence in turn, or else on all as one.

    `offsets` has the bytes by which each argument and the result start later than their buffers,
    and `within` the shapes of the arrays around them.
    """

    workload: Workload
    each: bool
    offsets: tuple[Extent, ...]
    within: Mapping[str, Shape]


class Part(NamedTuple):
    """A layer that is the model's own at the position `owner`, or else serves that one.

    If some token is padding, it runs as `trimmed` says. Otherwise it runs as it is, or not at all.
    """

    layer: Layer
    owner: int
    is_own: bool = True
    trimmed: Trimmed | None = None
    runs_whole: bool = True


class Trimming(NamedTuple):
    """`table` is the result of `Spans`."""

    parts: list[Part]
    table: Tensor
    tokens: Tokens


def trimming(model: Model) -> Trimming | None:
    """None if every token is needed, or no mask says which are not."""
    axes = Axes(model.layers)
    found = (_Trimmer(model, axes, tokens).result() for tokens in axes.candidates())
    return next(filter(None, found), None)


class _Able(NamedTuple):
    """A layer that can do without the padding, where these masks allow it."""

    usage: Usage
    masks: list[tuple[Mask, Var]]


class _Trimmer:
    def __init__(self, model: Model, axes: Axes, tokens: Tokens) -> None:
        self._model, self._tokens, self._layers = model, tokens, model.layers
        self._roles = [Roles(axes, tokens, n) for n in range(len(model.layers))]
        self._stand_ins: dict[tuple[Tensor, Shape], Tensor] = {}
        # What the inputs have a part in, what a product over the tokens has, and how each lies.
        self._from_inputs, self._active = set(model.wiring.inputs.values()), set[Tensor]()
        self._written: dict[Tensor, dict[tuple[Extent, Extent], Role]] = {}
        self._packed: set[Tensor] = set()  # The results that hold only kept tokens
        for n, layer in enumerate(model.layers):
            reads = set(map(storage, layer.arguments))
            self._from_inputs |= {layer.result} if reads & self._from_inputs else set()
            self._active |= {layer.result} if reads & self._active or self._is_heavy(n) else set()
            self._written[layer.result] = self._role_keys(n, layer.workload.outputs[0])

    def result(self) -> Trimming | None:
        able, chosen, packed = self._able(), dict[int, Usage](), self._packed
        spans = Spans(self._tokens)
        for n, layer in enumerate(self._layers):
            if n in able and (self._is_heavy(n) or packed & set(map(storage, layer.arguments))):
                chosen[n] = able[n].usage
                packed |= {layer.result} if self._has_tokens(layer.result) else set()
                for mask, key in able[n].masks:
                    spans.add(mask, key, self._roles[n])
        sources = {x: source for (source, _), x in self._stand_ins.items()}
        told = (sources.get(x.source) for hidden in list(spans.masks)[:1] for x in loads(hidden))
        if self._from_inputs.isdisjoint(told):
            return None
        keeps_first = any(x.first or x.absolute for x in chosen.values())
        table = spans.table(keeps_first, any(x.last for x in chosen.values()))
        is_side = [layer.result not in self._active for layer in self._layers]
        parts = [Part(layer, n) for n, layer in enumerate(self._layers) if is_side[n]]
        for stages in partition([table]):
            workload, read = extract(stages)
            layer = Layer("padding", workload, tuple(sources.get(x, x) for x in read), stages[-1])
            parts.append(Part(layer, min(chosen), is_own=False))
        copies = {x: Tensor("", x.shape, x.dtype) for x in packed}
        for n in (n for n in range(len(self._layers)) if not is_side[n]):
            parts += (
                self._parts(n, chosen[n], copies) if n in chosen else [Part(self._layers[n], n)]
            )
        return Trimming(parts, table, self._tokens)

    def _able(self) -> dict[int, _Able]:
        """From the last layer back: one that needs the padding needs it in all its inputs."""
        graph, able = self._model.graph, {}
        outputs = map(storage, self._model.wiring.outputs.values())
        whole = set() if graph and graph.skip_padding else set(outputs)
        for n, layer in reversed(list(enumerate(self._layers))):
            is_wanted = layer.result in whole and self._has_tokens(layer.result)
            if layer.result in self._active and not is_wanted and (found := self._ability(n)):
                able[n] = found
            else:
                whole.update(map(storage, layer.arguments))
        return able

    def _ability(self, n: int) -> _Able | None:
        layer, roles, workload = self._layers[n], self._roles[n], self._layers[n].workload
        written = list(self._written[layer.result].values())
        if written.count("position") > 1 or written.count("batch") != bool(self._tokens.batch):
            return None
        sides: dict[Tensor, Tensor] = {}
        for x, source in zip(workload.inputs, map(storage, layer.sources), strict=True):
            if isinstance(source, Weight):
                sides[x] = source
            elif source not in self._active:
                sides[x] = self._stand_ins.setdefault((source, x.shape), replace(x, name=""))
            elif self._role_keys(n, x) != self._written[source]:
                return None
        if (usage := usage_of(workload, roles, sides)) is None:
            return None
        masks, found = Masks(sides), []
        for stage in workload.stages:
            keys = [var for var in stage.reduce_axes if roles.of_loop(var)]
            others = [var for var in stage.axes if roles.of_loop(var) == "position"]
            if keys and (len(keys) > 1 or len(others) > 1 or not (mask := masks.of(stage))):
                return None
            found += [(mask, keys[0])] if keys and mask else []
        return _Able(usage, found)

    def _parts(self, n: int, usage: Usage, packed: dict[Tensor, Tensor]) -> Iterator[Part]:
        """`packed` has the buffers for the kept tokens of some tensors, and gains more."""
        layer, roles = self._layers[n], self._roles[n]
        workload, (result,) = layer.workload, layer.workload.outputs
        pairs = [
            *zip(workload.inputs, map(storage, layer.sources), strict=True),
            (result, layer.result),
        ]
        each = not self._is_by_token(n, usage)
        for x, source in pairs if not each else ():
            if any(usage.axes[x]) and source not in packed:
                packed[source] = Tensor("", x.shape, x.dtype)
                yield self._moving(n, x, usage.axes[x], source, packed[source], packs=True)
        is_packed = {
            x: source in self._packed or (not each and any(usage.axes[x])) for x, source in pairs
        }
        *sources, written = (packed[source] if is_packed[x] else source for x, source in pairs)
        passed = {x: is_packed[x] for x, source in pairs if not isinstance(source, Weight)}
        trimmed = _trimmed(restricted(workload, roles, usage), usage.axes, passed, each)
        yield Part(replace(layer, sources=tuple(sources), result=written), n, True, trimmed)
        if is_packed[result] and layer.result in map(storage, self._model.wiring.outputs.values()):
            zeros = Workload(
                [], [define(result.shape, lambda *_: te.cast(0, result.dtype), "zeros")]
            )
            cleared = Trimmed(zeros, False, (0,), {})
            yield Part(Layer(layer.name, zeros, (), layer.result), n, False, cleared, False)
            yield self._moving(n, result, usage.axes[result], written, layer.result, packs=False)

    def _moving(
        self, n: int, x: Tensor, roles: list[Role], source: Tensor, result: Tensor, packs: bool
    ) -> Part:
        """Copies each sequence's span to the kept tokens if it `packs`, and otherwise back."""

        def copy(shape: Sequence[Extent]) -> Workload:
            given = te.placeholder(shape, x.dtype, "x")
            return Workload([given], [define(shape, lambda *at: given[at], "copy")])

        kept = {"batch": KEPT_BATCH.index, "position": KEPT_LENGTH.index, None: None}
        whole = copy(x.shape)
        part = copy([kept[role] or size for role, size in zip(roles, x.shape, strict=True)])
        passed = {whole.inputs[0]: not packs, whole.outputs[0]: packs}
        trimmed = _trimmed(part, dict.fromkeys(passed, roles), passed, each=True)
        return Part(Layer(self._layers[n].name, whole, (source,), result), n, False, trimmed)

    def _is_by_token(self, n: int, usage: Usage) -> bool:
        """Whether it treats each token by itself, in tensors where the tokens come one by one."""
        workload, roles = self._layers[n].workload, self._roles[n]
        if usage.first or usage.last or usage.relative or not self._tokens.batch:
            return False
        if any(roles.of_loop(var) for stage in workload.stages for var in stage.reduce_axes):
            return False
        shown = (
            [r for r, size in zip(own, x.shape, strict=True) if size != 1]
            for x, own in usage.axes.items()
            if any(own)
        )
        return all({*own[:2]} == {"batch", "position"} and not any(own[2:]) for own in shown)

    def _is_heavy(self, n: int) -> bool:
        products = (x for x in self._layers[n].workload.stages if pattern_of(x) in _PRODUCTS)
        return any("position" in self._roles[n].of_tensor(x) for x in products)

    def _has_tokens(self, result: Tensor) -> bool:
        return "position" in self._written[result].values()

    def _role_keys(self, n: int, x: Tensor) -> dict[tuple[Extent, Extent], Role]:
        pairs = zip(axis_keys(x.shape), self._roles[n].of_tensor(x), strict=True)
        return {key: role for key, role in pairs if role}


def _trimmed(
    workload: Workload,
    axes: Mapping[Tensor, Sequence[Role]],
    passed: Mapping[Tensor, bool],
    each: bool,
) -> Trimmed:
    """`passed` has the whole layer's arguments and result, and says which hold kept tokens."""
    offsets, within = list[Extent](), {}
    for x, is_packed in passed.items():
        sizes, unit = list(zip(axes[x], x.shape, strict=True)), ITEM_BYTES[x.dtype]
        if is_packed:
            offsets.append(product([BEFORE, unit, *(n for role, n in sizes if not role)]) * each)
            continue
        steps = {"batch": SEQUENCE, "position": START}
        moves = (product([steps[r], unit, *x.shape[n + 1 :]]) for n, r in enumerate(axes[x]) if r)
        offsets.append(as_extent(sum(moves)))
        # A span is contiguous only along the outermost of the axes that are longer than 1.
        longer = [n for n, (role, size) in enumerate(sizes) if role != "batch" and size != 1]
        if any(role for role, _ in sizes[longer[0] + 1 :]) if longer else False:
            within[x.name] = x.shape
    return Trimmed(workload, each, tuple(map(as_extent, offsets)), within)

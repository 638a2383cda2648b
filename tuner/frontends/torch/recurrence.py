"""Keeps recurrent layers whole while PyTorch traces, which would write out each of their steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

KINDS = {getattr(torch, name): name for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}


def whole_layers(is_needed: bool) -> contextlib.AbstractContextManager[Any]:
    """In it, each layer is one call of `tunebook.recurrent`."""
    return _WholeLayers() if is_needed else contextlib.nullcontext()


class _WholeLayers(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        is_padded = len(args) == 9 and isinstance(args[3], bool)  # Or else it is packed.
        if function in KINDS and is_padded and (found := _layers(KINDS[function], *args)):
            return found
        return function(*args, **(keywords or {}))


def _layers(
    kind: str,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    *settings: Any,
) -> tuple[Tensor, ...] | None:
    """None for those with dropout, projections or 16 bits."""
    dropout, is_training, is_bidirectional, is_batch_first = settings
    sides, each = 1 + is_bidirectional, len(weights) // count
    is_wide = x.dtype.itemsize >= 4 and not torch.is_autocast_enabled(x.device.type)
    if (dropout and is_training) or each != sides * (2 + 2 * has_biases) or not is_wide:
        return None
    states, finals = [state] if isinstance(state, Tensor) else state, []
    x = x.transpose(0, 1) if is_batch_first else x
    for n in range(count):
        firsts = [part[n * sides : (n + 1) * sides] for part in states]
        x, *lasts = _operator()(x, firsts, weights[n * each : (n + 1) * each], kind)
        finals.append(lasts)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*finals, strict=True))


@functools.cache
def _operator() -> Any:
    """One layer over [length, batch, features]. It gives its outputs, and then its last state."""

    def run(x: Tensor, state: list[Tensor], weights: list[Tensor], kind: str) -> list[Tensor]:
        sides, first = len(state[0]), state if kind == "lstm" else state[0]
        settings = len(weights) == 4 * sides, 1, 0.0, False, sides == 2, False
        return [y.contiguous() for y in getattr(torch, kind)(x, first, weights, *settings)]

    def sized(x: Tensor, state: list[Tensor], weights: object, kind: str) -> list[Tensor]:
        sides, _, hidden = state[0].shape
        return [x.new_empty(*x.shape[:2], sides * hidden), *(x.new_empty(y.shape) for y in state)]

    name = "tunebook::recurrent"
    torch.library.define(name, "(Tensor x, Tensor[] state, Tensor[] weights, str kind) -> Tensor[]")
    torch.library.impl(name, "CompositeExplicitAutograd", run)
    torch.library.register_fake(name, sized)
    return torch.ops.tunebook.recurrent.default

"""Grows a decoder's caches in place, where its graph concatenates.

A cache is a result of a function that comes back to it, and is returned with more joined to its
end. From then on it is the start of a longer tensor, and a call writes only what is new. The past
and the present share that memory as PyTorch's lazy clones do: whichever is written to gets a copy
first. Only the newest of them may be extended in place, so every tensor keeps its value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tuner.build.compiled import CompiledModel
from tuner.frontends.torch.convention import Convention, Input
from tuner.frontends.torch.values import address_of, is_usual, to_array, to_tensor
from tuner.serving.appending import Appender
from tuner.serving.executor import SizeError

_LEAST_ROOM = 64
# Attributes of a result's storage, which no copy of it inherits: the function that returned it,
# and for the newest tensor of a cache, its `_Claim`.
_MAKER, _CLAIM = "_tunebook_maker", "_tunebook_claim"


class _Claim(NamedTuple):
    """Nobody sees more of the memory than a tensor with this layout, which has so much room."""

    room: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class GrowingCaches:
    """Those of one graph. Without a `function`, it has none. `pasts` are the inputs whose arrays
    it makes itself."""

    def __init__(self, convention: Convention, run: Any, function: object) -> None:
        self._run, self._function = run, function
        self._joins = {x.present: x for x in convention.joins if function is not None}
        usual = [x for x in convention.outputs if x.device == "cpu" and is_usual(x.order or ())]
        self._returned = [x.place for x in usual if function is not None and len(x.order or ()) > 1]
        inputs = {x.name: x for x in convention.inputs if x.is_lent and is_usual(x.order)}
        growths = run.executor.blueprint.growths if isinstance(run, CompiledModel) else ()
        names = {x.name for x in usual}
        self._appender, self.pasts = None, list[Input]()
        can_grow = all(x.past in inputs and x.present in names for x in growths)
        if self._joins and growths and can_grow:
            self._appender, self.pasts = Appender(run.executor), [inputs[x.past] for x in growths]
        # PyTorch first compiles for one length. If that graph gives room, the next one is traced
        # for it, and no third is needed.
        self._gives_room = all(x.is_fixed for x in self._joins.values())

    def arrays(self, args: Sequence[Any]) -> dict[str, Any]:
        return {x.name: to_array(args[x.place]) for x in self.pasts}

    def run(self, args: Sequence[Any], feeds: dict[str, Any], out: dict[str, Any]) -> Any:
        """The model's outputs, of which caches may be tensors."""
        makers = {
            getattr(args[x.past].untyped_storage(), _MAKER, ...) for x in self._joins.values()
        }
        have_come_back = makers == {self._function}
        if have_come_back and self._appender:
            with contextlib.suppress(SizeError):  # The model may have another program for them.
                return self._append(self._appender, args, feeds, out)
        found = self._run(feeds | self.arrays(args), out=out or None)
        if have_come_back and self._gives_room:
            room = _room_for(max(found[name].shape[x.axis] for name, x in self._joins.items()))
            for name, x in self._joins.items():
                present = found[name] = _with_room(to_tensor(found[name], (), "cpu"), x.axis, room)
                _give_room(present, _Claim(room, present.shape, present.stride()))
        return found

    def note(self, values: Sequence[Any]) -> None:
        """Any of a call's outputs may come back as a cache."""
        for place in self._returned:
            setattr(values[place].untyped_storage(), _MAKER, self._function)

    def _append(
        self, appender: Appender, args: Sequence[Any], feeds: dict[str, Any], out: dict[str, Any]
    ) -> dict[str, Any]:
        pasts = [args[x.place] for x in self.pasts]
        rooms, shapes, done = list(map(_take_room, pasts)), [x.shape for x in pasts], None
        room = max(rooms)
        while done is None:
            room = room or _room_for(appender.room_needed(feeds, shapes))
            presents = [
                past._lazy_clone() if own == room else _with_room(past, x.axis, room)
                for past, own, x in zip(pasts, rooms, appender.growths, strict=True)
            ]
            done = appender(feeds, out or None, list(map(address_of, presents)), shapes, room)
            room = 0 if done is None else room
        found, shapes = done
        for x, present, shape in zip(appender.growths, presents, shapes, strict=True):
            found[x.present] = present.as_strided_(shape, strides := present.stride())
            if x.present in self._joins:
                _give_room(present, _Claim(room, tuple(shape), strides))
            else:
                found[x.present] = present.contiguous()
        return found


def _give_room(present: torch.Tensor, claim: _Claim) -> None:
    setattr(present.untyped_storage(), _CLAIM, claim)


def _take_room(past: torch.Tensor) -> int:
    """Only one call ever gets it. Memory that NumPy or another process sees cannot be cloned."""
    claim: _Claim | None = vars(storage := past.untyped_storage()).pop(_CLAIM, None)
    if claim is None or claim[1:] != (past.shape, past.stride()) or past.storage_offset():
        return 0
    return claim.room if storage.resizable() and not storage.is_shared() else 0


def _room_for(length: int) -> int:
    return max(length * 3 // 2, _LEAST_ROOM)


def _with_room(x: torch.Tensor, axis: int, room: int) -> torch.Tensor:
    """A copy. The rest is cleared, since `torch.save` writes all of a tensor's memory."""
    whole = torch.zeros((*x.shape[:axis], room, *x.shape[axis + 1 :]), dtype=x.dtype, device="cpu")
    return whole.as_strided_(x.shape, whole.stride()).copy_(x.detach())

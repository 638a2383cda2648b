"""Which of a graph's weights become constants, and noticing that those have changed.

Every other weight is an input, which kernels read where it lies, and so is never out of date.
"""

from __future__ import annotations

import hashlib
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tuner.build.packings import Packings
from tuner.frontends.torch.fingerprint import fingerprinter
from tuner.frontends.torch.site import like
from tuner.frontends.torch.values import is_dense, is_plain, order_of, picker

# Folding a norm into a convolution, and Winograd's transform, save more than a check costs.
_PREPARED = (torch.ops.aten.convolution, torch.ops.aten._native_batch_norm_legit_no_training)

_version_of = operator.attrgetter("_version")
_packings: weakref.WeakKeyDictionary[torch.UntypedStorage, Packings] = weakref.WeakKeyDictionary()


def worth_holding(graph: fx.Graph, static: Collection[int], frozen: bool) -> list[int]:
    """Of the `static` arguments, the positions of those to compile in."""
    inputs = graph.find_nodes(op="placeholder")
    fixed = {inputs[n]: n for n in sorted(static) if _is_fixed(like(inputs[n]))}
    if frozen:
        return list(fixed.values())
    behind = {node: {node} for node in fixed if _can_be_checked(like(node))}
    wanted: set[fx.Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if sources and all(source in behind for source in sources):
            behind[node] = set().union(*(behind[source] for source in sources))
        elif getattr(node.target, "overloadpacket", None) in _PREPARED:
            wanted.update(*(behind[source] for source in sources if source in behind))
    return [n for node, n in fixed.items() if node in wanted]


class Held:
    """Weights that have been compiled in, by position.

    `tensors` do not own their memory, so that a module which is deleted takes its weights with it.
    `on_freed` is told the position of one that is gone; nothing may read them after that.
    """

    def __init__(
        self, weights: Mapping[int, torch.Tensor], frozen: bool, on_freed: Callable[[int], None]
    ) -> None:
        self.tensors = {n: _unowned(weight) for n, weight in weights.items()}
        # The reference is to the storage: one to the tensor would make `swap_tensors` raise.
        storages = {n: weight.untyped_storage() for n, weight in weights.items()}
        self._references = [
            weakref.ref(storage, lambda _, n=n: on_freed(n))  # type: ignore[misc]
            for n, storage in storages.items()
        ]
        self.packings = _packings_of(list(storages.values()))
        self._readers = {
            n: fingerprinter(weight.data_ptr(), weight.nbytes)
            for n, weight in weights.items()
            if not frozen
        }
        self._fingerprints = {n: read() for n, read in self._readers.items()}
        self._marks = {n: _mark(weight) for n, weight in weights.items()}
        self._pick = picker(list(weights))
        self._pick_counted = picker([n for n, x in weights.items() if not x.is_inference()])
        self._all_marks = self._marks_in(weights)

    def changed(self, args: Sequence[torch.Tensor]) -> list[int]:
        """Their positions. Unless they are frozen, every byte is looked at."""
        marks = self._marks if self._marks_in(args) != self._all_marks else {}
        moved = [n for n, mark in marks.items() if _mark(args[n]) != mark]
        return moved or [n for n, read in self._readers.items() if read() != self._fingerprints[n]]

    def _marks_in(self, args: Any) -> object:
        """As `_mark` of each, without a call of Python's for each."""
        addresses = list(map(torch.Tensor.data_ptr, self._pick(args)))
        try:
            return addresses, list(map(_version_of, self._pick_counted(args)))
        except RuntimeError:  # One has been replaced by a tensor that has no version.
            return None


def _mark(weight: torch.Tensor) -> tuple[int, int]:
    """What PyTorch itself knows of a change."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def digest_of(weights: Mapping[int, torch.Tensor]) -> str:
    """Of every byte of each, as it is now. Hashing their fingerprints takes a fraction of the time
    that hashing them would."""
    digest = hashlib.sha256(str(list(weights)).encode())
    for weight in weights.values():
        dense = weight.permute(order_of(weight)).contiguous()
        digest.update(fingerprinter(dense.data_ptr(), dense.nbytes)())
    return digest.hexdigest()


def _unowned(weight: torch.Tensor) -> torch.Tensor:
    own = weight.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), own.device, own.nbytes()
    )
    tensor = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return tensor.set_(storage, weight.storage_offset(), weight.shape, weight.stride())


def _packings_of(storages: Sequence[torch.UntypedStorage]) -> Packings:
    """Graphs that have a weight in common are of one module."""
    found = next((_packings[each] for each in storages if each in _packings), None) or Packings()
    _packings.update(dict.fromkeys(storages, found))
    return found


def _is_fixed(value: torch.Tensor) -> bool:
    return is_plain(value) and not value.is_neg() and all(type(n) is int for n in value.shape)


def _can_be_checked(value: torch.Tensor) -> bool:
    return value.device.type == "cpu" and is_dense(value, order_of(value))

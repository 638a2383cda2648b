"""Notices that weights have changed since they were packed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

_SAMPLES, _SAMPLE_BYTES = 3, 4


class Watch:
    """A change through `.data` leaves no trace but the values, so a few of each are looked at too.

    It holds the weights' memory, so that no other tensor can come to lie at the same address.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.held = [weight.detach() for weight in weights]
        self._counted = [n for n, weight in enumerate(weights) if not weight.is_inference()]
        self._marks = self._marks_of(weights)
        places, self._owners = [], []
        for n, weight in enumerate(self.held):
            if weight.is_cpu and weight.is_contiguous() and weight.nbytes >= _SAMPLE_BYTES:
                starts = np.linspace(0, weight.nbytes - _SAMPLE_BYTES, _SAMPLES).astype(np.int64)
                places += [weight.data_ptr() + start + np.arange(_SAMPLE_BYTES) for start in starts]
                self._owners += [n] * _SAMPLES * _SAMPLE_BYTES
        # One array over the span of them all, of which only those places are ever read.
        addresses = np.array(places, np.int64).ravel()
        first, last = (int(addresses.min()), int(addresses.max())) if places else (0, -1)
        span = (ctypes.c_uint8 * (last + 1 - first)).from_address(first or 1)
        self._memory = np.ctypeslib.as_array(span)
        self._places = addresses - first
        self._samples = self._memory[self._places]

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """Their positions."""
        addresses, versions = self._marks_of(weights)
        if (addresses, versions) != self._marks:
            moved = (n for n, at in enumerate(addresses) if at != self._marks[0][n])
            pairs = zip(self._counted, versions, self._marks[1], strict=True)
            return {*moved, *(n for n, now, then in pairs if now != then)}
        differing = np.flatnonzero(self._memory[self._places] != self._samples)
        return {self._owners[n] for n in differing.tolist()}

    def _marks_of(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        return [w.data_ptr() for w in weights], [weights[n]._version for n in self._counted]

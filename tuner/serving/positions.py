"""Keeps count of each row's tokens, so that a decoder's caller need give only the new ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.runtime.memory import Array
from tuner.runtime.program import Argument

# The names that transformers gives these inputs, with their ranks.
MASK, POSITIONS, PLACES = "attention_mask", "position_ids", "cache_position"
_RANKS = {MASK: 2, POSITIONS: 2, PLACES: 1}
_TOKENS = ("input_ids", "inputs_embeds")


class Positions(NamedTuple):
    """`dtypes` has the inputs that follow from the tokens so far, and `tokens` names the input that
    brings new ones."""

    tokens: str
    dtypes: Mapping[str, str]

    @staticmethod
    def of(inputs: Mapping[str, Argument], kept: Mapping[str, Argument]) -> Positions | None:
        """A mask is not the decoder's own if it is as wide as something `kept` is long."""
        tokens = next((name for name in _TOKENS if name in inputs), None)
        lengths = {size for x in kept.values() for size in x.shape}
        dtypes = {
            name: x.dtype
            for name, x in inputs.items()
            if len(x.shape) == _RANKS.get(name)
            and (name != MASK or not (isinstance(x.shape[1], int) or x.shape[1] in lengths))
        }
        return Positions(tokens, dtypes) if tokens and dtypes else None

    def completed(
        self, given: Mapping[str, Any], seen: Array | None
    ) -> tuple[dict[str, Any], Array | None]:
        """The inputs to add or replace, and the mask of all tokens after this call. That is None
        once count is lost, as it is with inputs that are not plainly right or are on a device."""
        shape: tuple[int, ...] = getattr(given.get(self.tokens), "shape", ())
        if seen is None or len(shape) < 2:
            return {}, None
        (rows, new), before = shape[:2], seen.shape[1]
        mask = given.get(MASK) if MASK in self.dtypes else None
        made, dtype = dict[str, Any](), self.dtypes.get(MASK, "bool")
        if mask is None:
            mask = np.ones((rows, new), dtype)
        elif not isinstance(mask, np.ndarray) or mask.dtype != dtype:
            return {}, None
        if before and mask.shape == (len(seen), new):
            mask = np.concatenate([seen, mask], 1)
        elif mask.shape != (rows, before + new):
            return {}, None
        if MASK in self.dtypes:
            made[MASK] = mask
        if POSITIONS in self.dtypes and POSITIONS not in given:
            counts = np.cumsum(mask != 0, 1, self.dtypes[POSITIONS])[:, before:]
            made[POSITIONS] = np.maximum(counts - 1, 0)
        if PLACES in self.dtypes and PLACES not in given:
            made[PLACES] = np.arange(before, before + new, dtype=self.dtypes[PLACES])
        return made, mask.copy()

"""Rounds a matrix to four bits so that its products err least, given what its inputs are like.

Blocks of rows are rounded in turn, and those still to come make up for the errors so far, as in
GPTQ. The inputs' second moment is taken as a diagonal plus a few directions, so all that passes
from one block to the next is the error along each direction. Feedback inside a block would take
under 1% off a language model's squared errors, so a block is rounded at once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tuner.graph.channels import Channels
from tuner.runtime.memory import Array

# It has the range of float32, so a matrix need not be read to know that its scales fit. Codes are
# chosen for the scale as it is held, which makes up for its few digits.
SCALE_TYPE = "bfloat16"
# Where on the codes' axis a block's largest weight is tried.
_REACHES = (-8.0, -8.6, -7.4)
# Samples show only so much: each channel gains these shares of its own power and of the median's.
_OWN_DOUBT, _COMMON_DOUBT = 0.02, 0.1
_AT_ONCE = 2048  # Columns, so that a block of them stays in the cache.


class _Turn(NamedTuple):
    """What rounding one block takes."""

    block: int
    directions: Array  # [rank, size]
    amends: Array  # [size, rank]: how far each weight moves for an error along each direction.
    importance: Array  # [size]: what each weight's squared error costs, once it is made up for.


def rounded(matrix: Array, size: int, inputs: Channels | None) -> tuple[Array, Array]:
    """For [depth, columns]: codes from -8 to 7 as [blocks, size, columns], and their scales as
    [blocks, columns]. What is not finite lives on in its column's scales."""
    depth, columns = matrix.shape
    if missing := -depth % size:
        matrix = np.pad(matrix, [(0, missing), (0, 0)])
    diagonal, directions = _second_moment(inputs, depth)
    turns = _turns(
        np.pad(diagonal, (0, missing)) + _COMMON_DOUBT,
        np.pad(directions, [(0, missing), (0, 0)]),
        size,
    )
    blocks = matrix.reshape(-1, size, columns)
    codes, scales = np.empty(blocks.shape, np.int8), np.empty((len(blocks), columns), SCALE_TYPE)
    with np.errstate(invalid="ignore"):
        for part in (slice(n, n + _AT_ONCE) for n in range(0, columns, _AT_ONCE)):
            _round_columns(blocks[..., part], turns, codes[..., part], scales[..., part])
    return codes, scales


def _second_moment(inputs: Channels | None, depth: int) -> tuple[Array, Array]:
    """A diagonal and directions, [depth, rank], in units of the median channel's power.

    Without statistics that say something, channels are alike and unrelated.
    """
    alike = np.ones(depth), np.zeros((depth, 0))
    if inputs is None:
        return alike
    mean, deviation = inputs.mean.astype(np.float64), inputs.deviation.astype(np.float64)
    directions = np.vstack([mean] if inputs.directions is None else [mean, inputs.directions]).T
    power, shared = mean**2 + deviation**2, (directions**2).sum(1)
    if not (power.any() and np.isfinite(power + shared).all()):
        return alike
    diagonal = np.maximum(power - shared, 0) + _OWN_DOUBT * np.maximum(power, shared)
    typical = np.median(power[power > 0])
    return diagonal / typical, directions / np.sqrt(typical)


def _turns(diagonal: Array, directions: Array, size: int) -> list[_Turn]:
    """Strong blocks go first, while there are many others to make up for them."""
    own, rank = diagonal.reshape(-1, size, 1), directions.shape[1]
    along = directions.reshape(len(own), size, rank)
    order = np.argsort(-own.sum((1, 2)) - (along**2).sum((1, 2)), kind="stable")
    own, along = own[order], along[order]
    # An error along a direction costs the less, the more easily later blocks can undo it.
    ease = along.mT @ (along / own)
    later = np.zeros_like(ease)
    later[:-1] = np.cumsum(ease[:0:-1], 0)[::-1]
    costs = np.linalg.solve(np.eye(rank) + later, along.mT).mT
    moments = own * np.eye(size) + costs @ along.mT
    importance = moments.diagonal(0, 1, 2)
    parts = along.mT, np.linalg.solve(moments, costs), importance / importance.max(1, keepdims=True)
    single = (np.ascontiguousarray(part, np.float32) for part in parts)
    return [_Turn(*each) for each in zip(order.tolist(), *single, strict=True)]


def _round_columns(blocks: Array, turns: list[_Turn], codes: Array, scales: Array) -> None:
    owed = np.zeros((len(turns[0].directions), blocks.shape[-1]), np.float32)
    for turn in turns:
        weights = np.ascontiguousarray(blocks[turn.block], np.float32)
        wanted = weights + turn.amends @ owed
        scales[turn.block] = _best_scales(wanted, turn.importance)
        scale = scales[turn.block].astype(np.float32)
        codes[turn.block] = own = _nearest(_divided(wanted, scale))
        owed += turn.directions @ (weights - own * scale)


def _best_scales(block: Array, importance: Array) -> Array:
    """Each reach gives codes, and least squares the scale that suits them best."""
    above, below = block.max(0), block.min(0)
    largest = np.where(above > -below, above, below)
    unit = _divided(block, largest)
    fits, norms = np.empty((2, len(_REACHES), len(largest)), np.float32)
    for n, reach in enumerate(_REACHES):
        codes = _nearest(unit * reach)
        fits[n], norms[n] = importance @ (codes * unit), importance @ (codes * codes)
    steps = _divided(fits, norms)
    return np.asarray(largest * steps[(steps * fits).argmax(0), np.arange(len(largest))])


def _divided(values: Array, by: Array) -> Array:
    """0 where `by` is."""
    return np.asarray(values / np.where(by == 0, np.inf, by))


def _nearest(ratios: Array) -> Array:
    """The codes, in place."""
    return np.asarray(np.rint(ratios, out=ratios).clip(-8, 7, out=ratios))

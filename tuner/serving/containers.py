"""Sequences and optionals among a model's inputs and outputs, which its program has in parts.

A sequence is the elements of its tensors in one vector, and a table with a row for each shape.
An optional has a flag beside its value. The further parts have their names after the first's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import as_index
from registry.workload.scalar.printing import format_type
from tuner.runtime.program import Argument
from tuner.serving.blueprint import bound
from tuner.serving.inputs import named_sizes

SHAPES, PRESENT = " (shapes)", " (is present)"
NO_AXIS = -1  # Fills the row of a tensor that has fewer axes than another.


def containers_among(names: Collection[str]) -> list[str]:
    return [name for name in names if name + SHAPES in names or name + PRESENT in names]


def taken_apart(inputs: Mapping[str, Argument], given: object) -> object:
    """With arrays in the place of each list, and of each optional that is None or left out."""
    if not isinstance(given, Mapping) or not (names := containers_among(inputs)):
        return given
    parts, absent = dict(given), []
    for name in (x for x in names if x + SHAPES not in given and x + PRESENT not in given):
        value = given.get(name)
        if name + PRESENT in inputs:
            parts[name + PRESENT] = np.array(value is not None)
            absent += [name] * (value is None)
        if name + SHAPES in inputs and (name in given or name in absent):
            parts |= _flattened(
                inputs[name], inputs[name + SHAPES], [] if name in absent else value
            )
    plain = [x for name, x in inputs.items() if hasattr(parts.get(name), "shape")]
    sizes = named_sizes(plain, [parts[x.name].shape for x in plain])
    for x in (inputs[name] for name in absent if name + SHAPES not in inputs):
        shape = (as_index(bound(size, sizes)).const for size in x.shape)
        parts[x.name] = np.zeros(tuple(shape), x.dtype)
    return parts


def put_together(results: dict[str, Any]) -> dict[str, Any]:
    """With a list for each sequence, and None for each optional that is empty."""
    for name in containers_among(results):
        if (table := results.pop(name + SHAPES, None)) is not None:
            shapes, flat = [row[row != NO_AXIS].tolist() for row in table], results[name]
            spans = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
            results[name] = [flat[a:b].reshape(x) for (a, b), x in zip(spans, shapes, strict=True)]
        if not results.pop(name + PRESENT, True):
            results[name] = None
    return results


def _flattened(flat: Argument, table: Argument, value: object) -> dict[str, Any]:
    if not isinstance(value, list | tuple):
        raise ArgumentError(
            f"input {flat.name!r} is a sequence: give a list, not a {type(value).__name__}"
        )
    arrays = [np.asarray(x) for x in value]
    declared = table.shape[1] if isinstance(table.shape[1], int) else None
    width = max((x.ndim for x in arrays), default=0) if declared is None else declared
    rows = np.full((len(arrays), width), NO_AXIS, np.int64)
    for n, x in enumerate(arrays):
        if x.dtype != flat.dtype or declared not in (None, x.ndim):
            axes = "" if declared is None else f" and {declared} axes"
            raise ArgumentError(
                f"item {n} of input {flat.name!r} must have dtype {flat.dtype}{axes}, "
                f"but it is {format_type(x.dtype.name, x.shape)}"
            )
        rows[n, : x.ndim] = x.shape
    elements = np.concatenate([np.empty(0, flat.dtype), *(x.ravel() for x in arrays)])
    return {flat.name: elements, table.name: rows}

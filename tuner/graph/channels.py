"""Statistics of the channels that a layer reads, gathered from samples in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from registry.errors import ModelError
from tuner.runtime.memory import Array

RANK = 32
# A sketch is least exact in its weakest directions, so it holds more than are kept.
_SKETCH_ROWS = 2 * RANK


@dataclass(frozen=True, eq=False)
class Channels:
    """In `float32`: `mean` and `deviation` are [channels], and `directions` is [rank, channels].

    The covariance is about `directions.T @ directions`, but with `deviation ** 2` on its diagonal.
    """

    mean: Array
    deviation: Array
    directions: Array | None = None

    def require_count(self, count: int) -> None:
        shapes = [self.mean.shape, self.deviation.shape]
        if self.directions is not None:
            shapes.append(self.directions.shape[1:])
        if wrong := [list(shape) for shape in shapes if shape != (count,)]:
            raise ModelError(f"the layer reads {count} channels, but has statistics of {wrong[0]}")


class Observer:
    """Gathers `Channels`. Unless it is `sketching` it finds no directions, and is much quicker."""

    def __init__(self, sketching: bool = True) -> None:
        self._sketching = sketching
        self._count = 0
        self._mean: Array = np.zeros(())
        self._squares: Array = np.zeros(())  # The sum of squared distances from the mean.
        self._sketch: Array | None = None  # A few rows that scatter about as all have.

    def add(self, rows: Array) -> None:
        """Takes [rows, channels]. A row that is not finite is left out."""
        if not self._count:
            self._mean, self._squares = np.zeros((2, rows.shape[1]))
        centred = rows[np.isfinite(rows).all(1)].astype(np.float64)
        if not (count := len(centred)):
            return
        mean = centred.mean(0)
        centred -= mean
        before, self._count = self._count, self._count + count
        # The distance between the two means scatters as one more row does.
        shift = (mean - self._mean) * np.sqrt(before * count / self._count)
        self._mean += (mean - self._mean) * (count / self._count)
        self._squares += np.einsum("nc,nc->c", centred, centred) + shift**2
        if self._sketching:
            earlier = [] if self._sketch is None else [self._sketch]
            self._sketch = self._condensed(np.vstack([*earlier, centred, shift], dtype=np.float32))

    def channels(self, directions: bool) -> Channels:
        deviation = np.sqrt(self._squares / max(self._count, 1))
        leading = None
        if directions and self._sketch is not None:
            even = self._sketch / self._spread()
            strongest = np.linalg.eigh(even @ even.T)[1][:, ::-1][:, :RANK]
            leading = (strongest.T @ self._sketch / np.sqrt(self._count)).astype(np.float32)
        return Channels(self._mean.astype(np.float32), deviation.astype(np.float32), leading)

    def _condensed(self, rows: Array) -> Array:
        """Mixtures of the rows, by one step of subspace iteration from the first of them."""
        if len(rows) <= _SKETCH_ROWS:
            return rows
        even = rows / self._spread().astype(np.float32)
        return np.asarray(np.linalg.qr(even @ even[:_SKETCH_ROWS].T)[0].T @ rows)

    def _spread(self) -> Array:
        """Channels count alike, or directions would be spent on what `deviation` already says."""
        return np.maximum(np.sqrt(self._squares), 1e-30)

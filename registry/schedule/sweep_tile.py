"""How a GPU's block shares attention in one pass among its threads."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.flow import Sweep
from registry.schedule.warp_tile import padded
from registry.target.gpu import WARP
from registry.workload.scalar.index import as_index

RUN = 4  # Neighbouring elements that a thread takes as one vector.
_TEAMS = 8


class SweepTile(NamedTuple):
    """Each of `teams` has `rows` queries. Its `width` threads share the `keys` of a block for the
    scores, and then the `columns` of the result, in runs. All sizes are padded."""

    teams: int
    width: int
    rows: int
    keys: int
    inner: int
    columns: int
    run: int

    @property
    def block(self) -> tuple[int, int]:
        return self.width, self.teams

    @property
    def accumulators(self) -> int:
        return self.rows * (self.keys + self.columns) // self.width

    @property
    def shared_elements(self) -> int:
        """Of the queries, one block of keys and values, and its weights."""
        queries = self.teams * self.rows
        weights = queries * bank_padded(self.keys)
        return (queries + self.keys) * bank_padded(self.inner) + self.keys * self.columns + weights


def sweep_tile(sweep: Sweep) -> SweepTile:
    teams = min(sweep.queries, _TEAMS)
    width = WARP // 2 if teams == _TEAMS else WARP
    inner, columns = (as_index(axis.extent or 0).const for axis in (sweep.inner, sweep.column))
    run = next(n for n in (RUN, 2, 1) if padded(columns, n * width) == padded(columns, width))
    sizes = padded(sweep.keys, width), padded(inner, RUN), padded(columns, width)
    return SweepTile(teams, width, -(-sweep.queries // teams), *sizes, run)


def bank_padded(row: int) -> int:
    """A row of an odd number of vectors, so that neighbouring rows start in different banks."""
    return (-(-row // RUN) | 1) * RUN

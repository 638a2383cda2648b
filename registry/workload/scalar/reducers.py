"""The ways in which a reduction combines its terms."""

from collections.abc import Callable
from typing import NamedTuple

from registry.workload.scalar.dtypes import limits


class Reducer(NamedTuple):
    """`op` takes a term into the total, which starts as `identity(dtype)`. One that `picks` gives
    one of its terms, and so has no value over none."""

    op: str
    symbol: str
    identity: Callable[[str], int | float]
    picks: bool


REDUCERS = {
    "sum": Reducer("add", "+", lambda dtype: 0, picks=False),
    "max": Reducer("max", "max", lambda dtype: limits(dtype)[0], picks=True),
    "min": Reducer("min", "min", lambda dtype: limits(dtype)[1], picks=True),
}

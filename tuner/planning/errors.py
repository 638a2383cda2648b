"""How far a model's results are from those at its own precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from registry.errors import ArgumentError
from tuner.planning.samples import Feeds, Sample
from tuner.reference.compare import output_error

Results: TypeAlias = Mapping[str, Any]
Run: TypeAlias = Callable[[Feeds], Results]
Accept: TypeAlias = Callable[[Results, Results], object]

_DEVIATIONS, _MOST_MARGIN = 2.5, 3
_MOST_HELD_BYTES = 256 << 20


class Verdict(NamedTuple):
    error: float
    is_accepted: bool = True


class Judge:
    """Holds the right results of some samples: of all, unless they are vast.

    Those that a plan has `seen` may flatter it, so they can only raise its error.
    """

    def __init__(
        self,
        own: Run,
        held_out: Sequence[Sample],
        seen: Sequence[Sample] = (),
        accept: Accept | None = None,
    ) -> None:
        self._accept, self._cases, held = accept, list[tuple[Feeds, Results]](), 0
        self._unseen = len(held_out)
        for sample in (*held_out, *seen):
            if held > _MOST_HELD_BYTES and len(self._cases) > 1:
                break
            self._cases.append((sample.feeds, want := right_results(own, sample)))
            held += sum(x.nbytes for x in _arrays(want).values())

    def verdict(self, run: Run) -> Verdict:
        errors, is_accepted = [], True
        for feeds, want in self._cases:
            errors.append(error_of(want, got := run(feeds)))
            if errors[-1] == math.inf:
                return Verdict(math.inf, False)
            is_accepted = is_accepted and (not self._accept or bool(self._accept(want, got)))
        return Verdict(max(_to_expect(errors[: self._unseen]), *errors), is_accepted)


def right_results(own: Run, sample: Sample) -> Results:
    try:
        results = own(sample.feeds)
    except ArgumentError as error:
        raise ArgumentError(f"{sample.name}: {error}") from None
    for name in (name for name, x in _arrays(results).items() if (x != x).any()):
        raise ArgumentError(
            f"{sample.name}: the model's own output {name!r} has a NaN, so no error can be "
            "measured on it"
        )
    return results


def error_of(want: Results, got: Results) -> float:
    """The largest over the outputs."""
    right, found = _arrays(want), _arrays(got)
    if right.keys() != found.keys():
        return math.inf
    errors = (output_error(found[name], x) for name, x in right.items())
    return max((x if x == x else math.inf for x in errors), default=0.0)


def _to_expect(errors: Sequence[float]) -> float:
    """The largest, or more if they scatter: the next input is larger than all of n with a chance of
    1 in n + 1, so the largest alone would be a promise that is often broken."""
    if min(errors) == 0 or len(errors) < 2:
        return max(errors)
    logs = np.log(errors)
    high = math.exp(logs.mean() + _DEVIATIONS * logs.std(ddof=1) * math.sqrt(1 + 1 / len(errors)))
    return min(max(*errors, high), _MOST_MARGIN * max(errors))


def _arrays(results: Results) -> dict[str, Any]:
    """Each of a sequence's counts as an output."""
    lists = ((name, x) for name, x in results.items() if isinstance(x, list))
    items = {f"{name}[{n}]": x for name, each in lists for n, x in enumerate(each)}
    return {name: x for name, x in {**results, **items}.items() if isinstance(x, np.ndarray)}

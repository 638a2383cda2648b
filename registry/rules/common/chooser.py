"""How a rule asks for a decision, and who answers."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from registry.schedule import Stage

Option = TypeVar("Option", int, str, bool)


class Question(NamedTuple):
    key: str
    offered: tuple[Any, ...]
    answer: Any


class Chooser:
    """Answers from `given` where it can, then at random if it has `rng`, else as preferred."""

    def __init__(self, given: Mapping[str, Any], rng: random.Random | None = None) -> None:
        self.given, self.rng = given, rng
        self.decisions: dict[str, Any] = {}
        self.choices: dict[str, tuple[Any, ...]] = {}
        self.asked: list[Question] = []
        # The prefix of each decision's name. While it is None, the preferred option is taken.
        self.scope: str | None = None
        # The chance of a random answer. It varies, so that some samples stay near the default.
        self._randomness = rng.uniform(0.15, 0.8) if rng else 0

    def one_of(self, name: str, options: Iterable[Option]) -> Option:
        """One of the options, which are listed from the most promising to the least."""
        offered = tuple(dict.fromkeys(options))
        if len(offered) == 1 or self.scope is None:
            return offered[0]
        key = f"{self.scope}.{name}"
        if key in self.given:
            chosen = _closest(offered, self.given[key])
        elif self.rng and self.rng.random() < self._randomness:
            chosen = biased_choice(offered, self.rng)
        else:
            chosen = offered[0]
        self.note(Question(key, offered, chosen))
        return chosen

    def note(self, question: Question) -> None:
        self.asked.append(question)
        self.decisions[question.key], self.choices[question.key] = question.answer, question.offered

    def would_choose(self, question: Question) -> bool:
        """Whether it is sure to give the same answer. A random answer is never sure."""
        key, offered, option = question
        if key in self.given:
            return _closest(offered, self.given[key]) is option
        return self.rng is None and offered[0] is option

    def size(self, name: str, sizes: Iterable[int], preferred: float) -> int:
        """One of the sizes; the nearer to `preferred`, the more promising."""
        return self.one_of(name, sorted(sizes, key=lambda size: _distance(size, preferred)))

    def whether(self, name: str, preferred: bool) -> bool:
        return self.one_of(name, (preferred, not preferred))


Rule: TypeAlias = Callable[[Stage, Chooser], None]


def biased_choice(options: tuple[Option, ...], rng: random.Random) -> Option:
    """A random option, the earlier ones more often."""
    return rng.choices(options, [1 / (rank + 2) for rank in range(len(options))])[0]


def _closest(options: tuple[Option, ...], wanted: object) -> Option:
    for option in options:
        if type(option) is type(wanted) and option == wanted:
            return option
    if type(wanted) is int and 0 < wanted < 1 << 62 and type(options[0]) is int:
        return min(options, key=lambda option: _distance(int(option), wanted))
    return options[0]


def _distance(size: int, wanted: float) -> float:
    return abs(math.log(max(size, 0.1) / max(wanted, 0.1)))

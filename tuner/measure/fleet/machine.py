"""The driver's view of one machine of a fleet: the link to it, and what it said of itself."""

from __future__ import annotations

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from registry.errors import TuningError
from registry.target import Target
from tuner.measure.fleet import node


class MachineLost(Exception):
    """A machine will never answer."""


class Link(Protocol):
    """The way to one `Node`. A future fails with `MachineLost`, or with what the method raised."""

    name: str
    cores: int

    def call(self, method: str, /, *arguments: Any) -> Future[Any]: ...

    def end(self) -> None: ...


@dataclass(eq=False)
class Machine:
    """`targets` says what each wanted target means there, and `ahead` how its clock differs."""

    link: Link
    facts: dict[str, Any]
    ahead: float
    targets: dict[str, Target]
    users: set[int] = field(default_factory=set)


def introduce(link: Link, wanted: list[str]) -> Future[tuple[dict[str, Any], float]]:
    """The node's facts, and the time on our clock at which they came."""
    stamped: Future[tuple[dict[str, Any], float]] = Future()

    def stamp(described: Future[Any]) -> None:
        if error := described.exception():
            stamped.set_exception(error)
        else:
            stamped.set_result((described.result(), time.monotonic()))

    link.call("describe", wanted, link.cores).add_done_callback(stamp)
    return stamped


def admit(link: Link, introduction: Future[tuple[dict[str, Any], float]]) -> Machine:
    """Raises `MachineLost`, or a `TuningError` if it cannot measure the same code as the driver."""
    ours = node.versions()
    advice = f"Install on every node the same tunebook as on the driver, {ours['tunebook']}."
    try:
        facts, arrived = introduction.result()
    except MachineLost:
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or repr(error)
        raise TuningError(f"{link.name} cannot measure ({cause}). {advice}") from None
    for name, version in ours.items():
        if (theirs := facts["versions"].get(name)) != version:
            raise TuningError(
                f"{link.name} has {name} {theirs}, but the driver has {version}, so their times "
                f"would not be of the same code. {advice}"
            )
    targets = {text: Target.parse(target) for text, target in facts["targets"].items()}
    return Machine(link, facts, facts["clock"] - arrived, targets)

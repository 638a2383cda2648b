"""Deals trials out to a fleet's machines, and deals again those of a machine that is lost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from registry.errors import TuningError
from registry.schedule import Schedule
from registry.target import Target
from tuner.measure.fleet import node
from tuner.measure.fleet.fleet import Fleet
from tuner.measure.fleet.machine import Machine, MachineLost
from tuner.measure.measurer import Measurement

_MOST_LOSSES = 3  # A trial that takes so many machines with it may be the cause.


class FleetMeasurer:
    """A `Measurer` for one target, which sends each call to the calling thread's machines.

    `options` are passed on as they are. A deadline is put on each machine's clock.
    """

    def __init__(self, fleet: Fleet, target: Target) -> None:
        self._fleet, self._target = fleet, target

    def start(self) -> None:
        """The machines have started with the fleet."""

    def close(self) -> None:
        """The machines end with the fleet."""

    def roofline(self) -> None:
        """The machines of one kind need not share theirs."""

    def measure(
        self,
        schedules: Iterable[Schedule],
        *,
        incumbent: Schedule | None,
        deadline: float | None,
        **options: Any,
    ) -> Iterator[Measurement]:
        """Each machine times its part beside the incumbent, so all ratios are on one scale."""
        batch = list(schedules)
        asked: dict[int, tuple[Machine, Future[Any]]] = {}

        def deal(numbers: list[int]) -> None:
            machines = self._fleet.machines_for_thread(self._target, deadline)[: len(numbers)]
            for place, machine in enumerate(machines):
                first, *rest = part = numbers[place :: len(machines)]
                field = [incumbent, *(batch[n] for n in part)]
                request = self._request(machine, field, deadline, **options)
                asked[first] = machine, machine.link.call("begin", request)
                asked.update({n: (machine, machine.link.call("proceed")) for n in rest})

        deal(list(range(len(batch))))
        for number, schedule in enumerate(batch):
            outcome, losses = None, 0
            while number in asked:
                machine, future = asked.pop(number)
                try:
                    outcome = self._fleet.answer(machine, future, deadline)
                except MachineLost as loss:
                    losses = _counted(losses, loss)
                    deal([number, *(n for n in sorted(asked) if asked[n][0] is machine)])
            if outcome is None:
                return
            yield Measurement(schedule, *outcome)

    def race(
        self, schedules: Iterable[Schedule], *, deadline: float | None, **options: Any
    ) -> list[Measurement]:
        field, losses = list(schedules), 0
        while field and (machines := self._fleet.machines_for_thread(self._target, deadline)):
            request = self._request(machines[0], field, deadline, **options)
            future = machines[0].link.call("race", request)
            try:
                outcomes = self._fleet.answer(machines[0], future, deadline) or []
            except MachineLost as loss:
                losses = _counted(losses, loss)
            else:
                return [Measurement(s, *it) for s, it in zip(field, outcomes, strict=False)]
        return []

    def _request(
        self, to: Machine, field: Sequence[Schedule | None], deadline: float | None, **options: Any
    ) -> dict[str, Any]:
        theirs = None if deadline is None else deadline + to.ahead
        return node.request_for(field, self._fleet.timeout, deadline=theirs, **options)


def _counted(losses: int, loss: MachineLost) -> int:
    if losses + 1 >= _MOST_LOSSES:
        raise TuningError(f"{_MOST_LOSSES} machines in turn were lost on one trial: {loss}")
    return losses + 1

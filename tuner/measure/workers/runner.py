"""The driver's side of the timing worker: what it has open and loaded, and how long to wait."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from registry.errors import ArgumentError, TuningError
from registry.workload import Workload
from tuner.measure.workers.channel import Block, Failure, Message
from tuner.measure.workers.process import Worker
from tuner.measure.workers.timing import Timing
from tuner.reference.samples import Probe
from tuner.runtime.arguments import as_array, plain
from tuner.runtime.program import Argument

Inputs = Sequence[object] | Mapping[str, object]

KEPT_ANSWER_BYTES = 256 << 20
# Loading, packing and comparing are allowed this time, and that of the data at this rate.
_OVERHEAD_SECONDS = 1.0
_OVERHEAD_BYTES_A_SECOND = 20e6


class OutOfTime(Exception):
    """The caller's deadline came first. That says nothing about the candidate."""


@dataclass(frozen=True)
class Subject:
    """A workload, with the sample inputs that the user gave for it by position."""

    workload: Workload
    definition: str
    given: dict[int, Block]
    key: str
    probe: Probe | None = None

    def probed_with(self, probe: Probe) -> Subject:
        return dataclasses.replace(self, key=f"{self.key} {probe}", probe=probe)

    @staticmethod
    def of(workload: Workload, inputs: Inputs | None) -> Subject:
        if workload.dims:
            raise ArgumentError(
                f"cannot measure {workload.name!r} while it has dimensions without a size: "
                f"bind {', '.join(workload.dims)} first"
            )
        definition, named, given = workload.to_json(), _by_name(workload, inputs), {}
        digest = hashlib.sha256(definition.encode())
        for position, tensor in enumerate(workload.inputs):
            if tensor.name in named:
                wanted = Argument(tensor.name, cast("tuple[int, ...]", tensor.shape), tensor.dtype)
                array = plain(as_array(named[tensor.name], wanted, "sample input"))
                given[position] = cast("Block", array.reshape(-1).view("uint8").data)
                digest.update(b"%d:" % position)
                digest.update(given[position])
        return Subject(workload, definition, given, digest.hexdigest())


@dataclass(frozen=True)
class Entrant:
    """A compiled candidate, or the reason why there is none.

    As a leader it must also pass `probes`, where it is allowed `slack` beyond the rounding.
    """

    key: str
    compiled: Message | Failure
    tolerance: float
    probes: tuple[Probe, ...] = ()
    slack: float = 0


class Runner:
    def __init__(self, module: str, target: str) -> None:
        self.worker = Worker(module, "time-cuda" if target.startswith("cuda") else "time")
        self.deadline = math.inf
        self._target = target
        self._open: str | None = None
        self._overhead = _OVERHEAD_SECONDS
        self._loaded: dict[str, float] = {}  # The latest seconds of each
        # Kept here, so that neither a crash nor a long list of tasks repeats the reference.
        self._answers: OrderedDict[str, Message] = OrderedDict()

    def start(self) -> None:
        if not self.worker.running:
            self._open = None
            self.worker.start()

    def open(self, subject: Subject) -> None:
        """Make sure that the worker is running, with this subject's data at hand."""
        self.start()
        if self._open == subject.key:
            return
        self._open, self._loaded = None, {}
        try:
            reply = self._call(math.inf, "select", key=subject.key)
            if reply.fields["bytes"] is None:
                reply = self._open_afresh(subject)
        except Failure as failure:
            raise TuningError(
                f"cannot compute the right result of {subject.workload.name!r} to check "
                f"candidates against: {failure.error}"
            ) from None
        self._overhead = _OVERHEAD_SECONDS + reply.fields["bytes"] / _OVERHEAD_BYTES_A_SECOND
        self._open = subject.key

    def seconds(self, entrant: Entrant) -> float | None:
        """Its latest time, if it is loaded."""
        return self._loaded.get(entrant.key) if self.worker.running else None

    def load(self, entrant: Entrant, limit: float, keep: Sequence[Entrant]) -> None:
        """Load and check it, unloading all but `keep`. One call may take `limit` seconds."""
        if isinstance(entrant.compiled, Failure):
            raise Failure(entrant.compiled.status, entrant.compiled.error)
        if entrant.key in self._loaded:
            return
        self._loaded = {e.key: self._loaded[e.key] for e in keep if e.key in self._loaded}
        reply = self._call(
            limit,
            "load",
            entrant.compiled.blocks,
            key=entrant.key,
            keep=list(self._loaded),
            target=self._target,
            tolerance=entrant.tolerance,
            **entrant.compiled.fields,
        )
        if (seconds := reply.fields["seconds"]) > limit:
            raise Failure("timeout", f"one call took {seconds:.3g} s; the limit is {limit:.3g} s")
        self._loaded[entrant.key] = seconds

    def check(self, entrant: Entrant) -> None:
        """Check it again: a race between threads need not show on the first call."""
        limit = self._patience([entrant])
        seconds = self._loaded.pop(entrant.key)
        self._call(limit, "check", key=entrant.key, tolerance=entrant.tolerance)
        self._loaded[entrant.key] = seconds

    def challenge(self, entrant: Entrant, rival: Entrant | None) -> Timing:
        limit = self._patience([entrant, rival or entrant])
        reply = self._call(limit, "challenge", key=entrant.key, rival=rival and rival.key)
        return self._timings([entrant], reply)[0]

    def race(self, entrants: Sequence[Entrant]) -> list[Timing]:
        reply = self._call(self._patience(entrants), "race", keys=[e.key for e in entrants])
        return self._timings(entrants, reply)

    def _patience(self, entrants: Sequence[Entrant]) -> float:
        return sum(1 + 50 * self._loaded[entrant.key] for entrant in entrants)

    def _timings(self, entrants: Sequence[Entrant], reply: Message) -> list[Timing]:
        timings = [Timing(*pair) for pair in reply.fields["timings"]]
        self._loaded.update((e.key, t.seconds) for e, t in zip(entrants, timings, strict=True))
        return timings

    def _open_afresh(self, subject: Subject) -> Message:
        known = self._answers.get(subject.key, Message({"answers": None}))
        reply = self._call(
            math.inf,
            "open",
            [*subject.given.values(), *known.blocks],
            key=subject.key,
            workload=subject.definition,
            given=list(subject.given),
            probe=subject.probe,
            answers=known.fields["answers"],
        )
        if "answers" in reply.fields:
            self._answers[subject.key] = reply
        if subject.key in self._answers:
            self._answers.move_to_end(subject.key)
        while len(self._answers) > 1000 or self._answer_bytes() > KEPT_ANSWER_BYTES:
            self._answers.popitem(last=False)
        return reply

    def _answer_bytes(self) -> int:
        return sum(len(block) for reply in self._answers.values() for block in reply.blocks)

    def _call(
        self, limit: float, request: str, blocks: Sequence[Block] = (), /, **fields: Any
    ) -> Message:
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if self._open is not None and not self.worker.running:
            raise Failure("crash", "the worker died between two requests")
        try:
            self.worker.ask(request, blocks, **fields)
            wait = min(limit + self._overhead, self.deadline - time.monotonic())
            return self.worker.answer(wait if wait < 1e9 else None)
        except Failure as failure:
            if failure.status == "timeout" and time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise
        except BaseException:
            self.worker.stop()  # Its answer may still be on the way.
            raise


def _by_name(workload: Workload, inputs: Inputs | None) -> Mapping[str, object]:
    names = [tensor.name for tensor in workload.inputs]
    if inputs is None:
        return {}
    if isinstance(inputs, Mapping):
        if unknown := [name for name in inputs if name not in names]:
            raise ArgumentError(
                f"{workload.name!r} has no input {unknown[0]!r}: its inputs are {', '.join(names)}"
            )
        return inputs
    if not isinstance(inputs, list | tuple) or len(inputs) != len(names):
        raise ArgumentError(
            f"sample inputs for {workload.name!r} must be a list with an array for each of "
            f"{', '.join(names)}, or a mapping from some of those names to arrays"
        )
    return dict(zip(names, inputs, strict=True))

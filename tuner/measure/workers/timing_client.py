"""The driver's side of the timing worker: what it has open and loaded, and how long to wait."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from registry.analysis.roofline import Roofline
from registry.errors import ArgumentError, TuningError
from registry.target import Target
from registry.workload import Workload
from registry.workload.sampled import definition
from tuner.measure.timing import Timing
from tuner.measure.workers.channel import Block, Failure, Message
from tuner.measure.workers.process import Worker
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
class SampleData:
    """A workload, with the sample inputs that the user gave for it by position.

    `definition` and `point` are JSON: the workload whose code is timed, and the sizes to give it.
    """

    workload: Workload
    definition: str
    point: str
    given: dict[int, Block]
    key: str
    probe: Probe | None = None

    def probed_with(self, probe: Probe) -> SampleData:
        return dataclasses.replace(self, key=f"{self.key} {probe}", probe=probe)

    @staticmethod
    def of(workload: Workload, inputs: Inputs | None) -> SampleData:
        if workload.dims:
            raise ArgumentError(
                f"cannot measure {workload.name!r} while it has dimensions without a size: "
                f"bind {', '.join(workload.dims)} first"
            )
        (text, point), named, given = definition(workload), _by_name(workload, inputs), {}
        digest = hashlib.sha256(f"{text}{point}".encode())
        for position, tensor in enumerate(workload.inputs):
            if tensor.name in named:
                wanted = Argument(tensor.name, cast("tuple[int, ...]", tensor.shape), tensor.dtype)
                array = plain(as_array(named[tensor.name], wanted, "sample input"))
                given[position] = cast("Block", array.reshape(-1).view("uint8").data)
                digest.update(b"%d:" % position)
                digest.update(given[position])
        return SampleData(workload, text, json.dumps(point), given, digest.hexdigest())


@dataclass(frozen=True)
class Candidate:
    """A compiled candidate, or the reason why there is none.

    As a leader it must also pass `probes`, where it is allowed `slack` beyond the rounding.
    """

    key: str
    compiled: Message | Failure
    tolerance: float
    probes: tuple[Probe, ...] = ()
    slack: float = 0
    footprint: int = 0


class TimingClient:
    def __init__(self, module: str, target: Target) -> None:
        self.worker = Worker(module, "time", target)
        self.deadline = math.inf
        self._open: str | None = None
        self._overhead = _OVERHEAD_SECONDS
        self._loaded: dict[str, float] = {}  # The latest seconds of each
        # Kept here, so that neither a crash nor a long list of tasks repeats the reference.
        self._answers: OrderedDict[str, Message] = OrderedDict()

    def start(self) -> None:
        if not self.worker.running:
            self._open = None
            self.worker.start()

    def open(self, data: SampleData) -> None:
        """Make sure that the worker is running, with this sample data open."""
        self.start()
        if self._open == data.key:
            return
        self._open, self._loaded = None, {}
        try:
            reply = self._call(math.inf, "select", key=data.key)
            if reply.fields["bytes"] is None:
                reply = self._open_afresh(data)
        except Failure as failure:
            raise TuningError(
                f"cannot compute the right result of {data.workload.name!r} to check "
                f"candidates against: {failure.error}"
            ) from None
        self._overhead = _OVERHEAD_SECONDS + reply.fields["bytes"] / _OVERHEAD_BYTES_A_SECOND
        self._open = data.key

    def seconds(self, candidate: Candidate) -> float | None:
        """Its latest time, if it is loaded."""
        return self._loaded.get(candidate.key) if self.worker.running else None

    def load(self, candidate: Candidate, limit: float, keep: Sequence[Candidate]) -> None:
        """Load and check it, unloading all but `keep`. One call may take `limit` seconds."""
        if isinstance(candidate.compiled, Failure):
            raise Failure(candidate.compiled.status, candidate.compiled.error)
        if candidate.key in self._loaded:
            return
        self._loaded = {e.key: self._loaded[e.key] for e in keep if e.key in self._loaded}
        reply = self._call(
            limit,
            "load",
            candidate.compiled.blocks,
            key=candidate.key,
            keep=list(self._loaded),
            footprint=candidate.footprint,
            tolerance=candidate.tolerance,
        )
        if (seconds := reply.fields["seconds"]) > limit:
            raise Failure("timeout", f"one call took {seconds:.3g} s; the limit is {limit:.3g} s")
        self._loaded[candidate.key] = seconds

    def check(self, candidate: Candidate) -> None:
        """Check it again: a race between threads need not show on the first call."""
        limit = self._patience([candidate])
        seconds = self._loaded.pop(candidate.key)
        self._call(limit, "check", key=candidate.key, tolerance=candidate.tolerance)
        self._loaded[candidate.key] = seconds

    def challenge(self, candidate: Candidate, rival: Candidate | None) -> Timing:
        limit = self._patience([candidate, rival or candidate])
        reply = self._call(limit, "challenge", key=candidate.key, rival=rival and rival.key)
        return self._timings([candidate], reply)[0]

    def race(self, candidates: Sequence[Candidate]) -> list[Timing]:
        reply = self._call(self._patience(candidates), "race", keys=[e.key for e in candidates])
        return self._timings(candidates, reply)

    def roofline(self) -> Roofline | None:
        self.start()
        self.deadline = math.inf
        try:
            return Roofline.from_json(self._call(math.inf, "roofline").fields["roofline"])
        except Failure:
            return None

    def _patience(self, candidates: Sequence[Candidate]) -> float:
        return sum(2 + 100 * self._loaded[candidate.key] for candidate in candidates)

    def _timings(self, candidates: Sequence[Candidate], reply: Message) -> list[Timing]:
        timings = [Timing(*pair) for pair in reply.fields["timings"]]
        self._loaded.update((e.key, t.seconds) for e, t in zip(candidates, timings, strict=True))
        return timings

    def _open_afresh(self, data: SampleData) -> Message:
        known = self._answers.get(data.key, Message({"answers": None}))
        reply = self._call(
            math.inf,
            "open",
            [*data.given.values(), *known.blocks],
            key=data.key,
            workload=data.definition,
            point=json.loads(data.point),
            given=list(data.given),
            probe=data.probe,
            answers=known.fields["answers"],
        )
        if "answers" in reply.fields:
            self._answers[data.key] = reply
        if data.key in self._answers:
            self._answers.move_to_end(data.key)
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
            return self.worker.answer(wait if wait < 1e6 else None)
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

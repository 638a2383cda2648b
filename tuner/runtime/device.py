"""What running kernels and models needs of a back end.

An address is an integer in the back end's own memory. Arrays at addresses are C-contiguous.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from registry.target import Target
from tuner.runtime.arguments import typed_array
from tuner.runtime.constants import Constants
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.program import Argument, Code, Sizes

# The first registers of a model's frame, which native code knows by their numbers.
ARENA, ARENA_BYTES, KEY, WORKSPACE, TURN, HOST = range(6)


class Buffer(Protocol):
    """Memory that lasts as long as this object."""

    address: int

    def write(self, array: Operand) -> None: ...

    def read(self, array: Operand) -> None:
        """Fill `array`, once all that was launched has finished."""


class Stopwatch(Protocol):
    """Times one call without its copies, and without the cost of Python."""

    def run(self, calls: int) -> float:
        """The seconds that so many calls take."""

    def check(self) -> float:
        """One call with its scratch memory poisoned, and its seconds. May raise `Misbehaved`."""


class Module(Protocol):
    """Loaded code with its constants."""

    code: Code

    def entry(self, sizes: Sizes) -> Callable[..., Any]:
        """`f(*inputs, out=None)`, which takes users' arrays and checks them."""

    def stopwatch(self, sizes: Sizes, addresses: Sequence[int]) -> Stopwatch:
        """For the call whose inputs and outputs lie at these addresses."""


class Step(NamedTuple):
    """A call to the variant whose position is in the register `choice`. Each variant comes with the
    registers that hold the addresses of its inputs and outputs, and `dims` has the dimensions'.

    A native pipeline also runs the tape `first`, and then makes the call as often as the register
    `repeats` says: each time after the tape `each`, with the count so far in the register `TURN`.
    A `jump` has a register and a position: unless that is positive, the step there comes next.
    """

    variants: Sequence[tuple[Module, Sequence[int]]]
    choice: int
    dims: Mapping[str, int]
    repeats: int
    first: Array | None = None
    each: Array | None = None
    jump: tuple[int, int] | None = None


class Pipeline(Protocol):
    """Steps that run in order. A `frame` holds the registers of one call."""

    # If they work on the host's arrays: the addresses of a function like `steps` in the CPU's
    # pipeline.ll, and of its table.
    native: tuple[int, int] | None

    def run(self, frame: Array) -> int | None:
        """Returns the position of the step that failed, if any did. A kernel fails on an index out
        of range."""

    def times(self, frame: Array) -> Sequence[float]:
        """The seconds of each step."""

    def limit_threads(self, count: int) -> None:
        """Use at most so many of the host's from now on."""


class Device(Protocol):
    is_native: bool = False  # Whether its pipelines are.
    packs_constants: bool = False  # Whether schedules may keep constants in layouts of their own.

    def load(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> Module:
        """The module keeps no reference to `constants`. Those that are loaded with one `held`
        share what they make of constants with the same key.

        If it `packs_constants`, that is a host array under each name, and a saved model holds them.
        """

    def allocate(self, size: int) -> Buffer: ...

    def pipeline(self, steps: Sequence[Step]) -> Pipeline:
        """The register `WORKSPACE` has an address with room for any step's `workspace_bytes` and
        `scratch`."""

    def address_of(self, array: Operand) -> int | None:
        """Where kernels can use an array as it lies. None if it must be copied."""
        return None

    def device_array(self, value: object, label: str) -> DeviceArray | None:
        """A user's array, if it is in the memory of a device other than the host."""
        return None

    def empty_like(self, model: DeviceArray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        """A new array of the same library. Only what `device_array` gave is a model."""
        raise NotImplementedError

    def queue(
        self, operands: Iterable[Operand], waits: bool = False
    ) -> contextlib.AbstractContextManager[object]:
        """Around one call on these arrays. It gives a key: calls with equal keys do not overlap on
        the device. With `waits`, or if any array is the host's, the call has ended afterwards."""
        return contextlib.nullcontext()

    def shape_of(self, value: object, argument: Argument) -> tuple[int, ...]:
        """Of a user's array."""
        array = self.device_array(value, f"input {argument.name!r}")
        return (array or typed_array(value, argument, "input")).shape

    def on_host(self, value: object, argument: Argument) -> object:
        """A user's constant, copied to the host if it is on the device."""
        return value

"""What kernels, models and measuring need of a back end.

An address is an integer in the back end's own memory. Arrays at addresses are C-contiguous.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from registry.target import Target
from tuner.runtime.arguments import typed_array
from tuner.runtime.constants import Constants
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.program import Argument, Code, Program, Sizes

if TYPE_CHECKING:
    from registry.analysis.roofline import Roofline
    from registry.schedule import Schedule
    from tuner.lower.ir import Within


class Misbehaved(Exception):
    """A kernel did on valid data what no kernel may do."""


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
    """A call to one of `variants`, whose inputs and outputs are at these places in a list."""

    variants: Sequence[Module]
    places: Sequence[int]


class Launcher(Protocol):
    """Steps that are ready to run. `workspace` is the address of `workspace_bytes` of its own."""

    workspace_bytes: int

    def run(self, addresses: Array, workspace: int) -> int | None:
        """Returns the position of the first step that met an index out of range, if any did."""

    def times(self, addresses: Array, workspace: int) -> Sequence[float]:
        """The seconds of each step."""


class Pipeline(Protocol):
    def at(self, sizes: Sizes, choices: Array) -> Launcher:
        """`choices` has, for each step, the position of the variant to run."""


class Backend(Protocol):
    # Stored times and failures are trusted only under the same version: raise it whenever the
    # generated code changes enough to change them.
    compiler: str
    comment: str = "//"  # What starts one in its source.
    packs_constants: bool = False  # Whether schedules may keep constants in layouts of their own.
    ready_sizes: int = 8  # How many sizes of a dynamic kernel or model are worth keeping ready.

    def render(self, schedule: Schedule, constants: Iterable[str], within: Within) -> Program:
        """Works on any machine. `constants` names the inputs that are bound ahead of time."""

    def toolchain(self, target: Target) -> object:
        """All but its name that `render` and `build` take from a target, as JSON data.

        Raises a TargetError unless this machine can make its kernels.
        """

    def build(self, program: Program, target: Target) -> Sequence[bytes]: ...

    def assembly(self, program: Program, target: Target) -> str: ...

    def load(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> Module:
        """The module keeps no reference to `constants`. Those that are loaded with one `held`
        share what they make of constants with the same key.

        If it `packs_constants`, that is a host array under each name, and a saved model holds them.
        """

    def allocate(self, size: int) -> Buffer: ...

    def pipeline(self, steps: Sequence[Step]) -> Pipeline: ...

    def require_measurable(self, target: Target) -> None:
        """Raise a TargetError unless this machine can compile and time the target's kernels."""
        self.toolchain(target)

    def needs(self, target: Target) -> list[str]:
        """The features of this machine that the code built here may use."""
        return []

    def lacks(self, target: Target, needs: Sequence[str]) -> list[str]:
        """What this machine is missing, to run code that another built with these `needs`."""
        return []

    def roofline(self, target: Target) -> Roofline | None:
        """This machine's peaks, measured just now."""
        return None

    def with_cold_cache(
        self, stopwatch: Stopwatch, target: Target, footprint: int
    ) -> Callable[[int], float]:
        """`stopwatch.run`, but with the constants as cold as if `footprint` bytes were read
        between two calls."""
        return stopwatch.run

    def become_worker(self) -> None:
        """This process will do nothing but build or time one candidate after another."""
        return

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

"""Calls a GPU kernel on users' arrays, on the host or on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda import arrays
from tuner.backends.cuda.route import Launcher
from tuner.runtime.arguments import as_input, as_output, given_outputs, ordered_inputs, plain
from tuner.runtime.memory import DeviceArray, Operand
from tuner.runtime.program import BAD_INDEX_ADVICE, Function
from tuner.runtime.staging import Stagings


class Caller:
    """NumPy arrays are copied, and the call waits for them. Device arrays are used where they lie:
    the call goes down their stream, and returns at once. If an input is a device array, so are
    the outputs."""

    def __init__(
        self, function: Function, load: Callable[[], Launcher], stagings: Stagings
    ) -> None:
        self.function, self._load, self._stagings = function, load, stagings
        self._launcher: Launcher | None = None
        self._inputs = [(x, f"input {x.name!r}") for x in function.inputs]
        self._outputs = [(x, f"output {x.name!r}") for x in function.outputs]

    def __call__(self, /, *args: object, out: object = None, **keywords: object) -> Any:
        launcher = self._launcher = self._launcher or self._load()
        function, seen, model = self.function, dict[str, Operand](), None
        complete = len(args) == len(self._inputs) and not keywords
        values = args if complete else ordered_inputs(function, args, keywords)
        for (argument, label), value in zip(self._inputs, values, strict=True):
            own = seen[label] = as_input(arrays.device_array(value, label) or value, argument)
            model = model or (own if isinstance(own, DeviceArray) else None)
        results = list(given_outputs(function, out))
        for n, (argument, label) in enumerate(self._outputs):
            if results[n] is not None:
                given = arrays.device_array(results[n], label) or results[n]
                seen[label] = as_output(given, argument, seen)
            elif model:
                seen[label] = made = arrays.empty_like(model, argument.shape, argument.dtype)
                results[n] = made.owner
            else:
                seen[label] = results[n] = np.empty(argument.shape, argument.dtype)
        self._run(launcher, list(seen.values()))
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, launcher: Launcher, given: list[Operand]) -> None:
        count = len(self._inputs)
        operands = [x if isinstance(x, DeviceArray) else plain(x) for x in given]
        with arrays.queue_for(operands) as key:
            staging = self._stagings.take(key)
            try:
                addresses = [staging.place(n, x, copy=n < count) for n, x in enumerate(operands)]
                workspace = staging.reserve("workspace", launcher.workspace_bytes)
                failed = launcher.run(np.array(addresses, np.int64), workspace)
                for n in range(count, len(operands)):
                    staging.fetch(n, operands[n])
            finally:
                self._stagings.give_back(key, staging)
        if failed is not None:
            raise ArgumentError(BAD_INDEX_ADVICE)
        for array, copy in zip(given[count:], operands[count:], strict=True):
            if not isinstance(array, DeviceArray) and not np.may_share_memory(array, copy):
                array[...] = copy

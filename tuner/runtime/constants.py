"""A kernel's constants, each read only if something has yet to be made of it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping

from tuner.runtime.arguments import plain
from tuner.runtime.memory import Array
from tuner.runtime.program import Program


class Constants(Mapping[str, Array]):
    """Arrays by name. Wherever two have the same key, they are the same constant."""

    def __init__(self, keys_by_name: Mapping[str, str], read: Callable[[str], Array]) -> None:
        """`read` takes a key."""
        self.keys_by_name, self._read = keys_by_name, read
        self._arrays: dict[str, Array] = {}

    @staticmethod
    def of(arrays: Mapping[str, Array]) -> Constants:
        return Constants({name: name for name in arrays}, arrays.__getitem__)

    def by_content(self, known: dict[str, str]) -> Constants:
        """The same arrays, with keys that hold in every model. `known` has the new key for each
        old one. It gains those that it lacks, for which the arrays are read."""
        for name, key in self.keys_by_name.items():
            if key not in known:
                known[key] = _digest(self[name])
        keys = {name: known[key] for name, key in self.keys_by_name.items()}
        names = {key: name for name, key in keys.items()}
        return Constants(keys, lambda key: self[names[key]])

    def keys_for(self, program: Program) -> dict[str, str]:
        """With a key for each layout that the program makes of them."""
        keys = dict(self.keys_by_name)
        for name, (digest, *sources) in program.layouts.items():
            keys[name] = "\n".join([digest, *(self.keys_by_name[x] for x in sources)])
        return keys

    def __getitem__(self, name: str) -> Array:
        if (key := self.keys_by_name[name]) not in self._arrays:
            self._arrays[key] = self._read(key)
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys_by_name)

    def __len__(self) -> int:
        return len(self.keys_by_name)


def _digest(array: Array) -> str:
    digest = hashlib.sha256(plain(array).reshape(-1).view("uint8").data)
    return f"{array.dtype.name}{array.shape}{digest.hexdigest()}"

"""A kernel's constants, each read only if something has yet to be made of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tuner.runtime.memory import Array


class Constants(Mapping[str, Array]):
    """Arrays by name. Wherever two have the same key, they are the same constant."""

    def __init__(self, keys_by_name: Mapping[str, str], read: Callable[[str], Array]) -> None:
        """`read` takes a key."""
        self.keys_by_name, self._read = keys_by_name, read
        self._arrays: dict[str, Array] = {}

    @staticmethod
    def of(arrays: Mapping[str, Array]) -> Constants:
        return Constants({name: name for name in arrays}, arrays.__getitem__)

    def __getitem__(self, name: str) -> Array:
        if (key := self.keys_by_name[name]) not in self._arrays:
            self._arrays[key] = self._read(key)
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys_by_name)

    def __len__(self) -> int:
        return len(self.keys_by_name)

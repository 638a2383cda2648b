"""Let a package import each of its public names on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def export(package: str, homes: Mapping[str, str]) -> None:
    """`homes` gives each name's module, relative to `package`. It may be that module itself."""
    module = sys.modules[package]
    vars(module)["_homes"] = homes
    module.__class__ = _Package


class _Package(ModuleType):
    _homes: Mapping[str, str]

    def __getattr__(self, name: str) -> Any:
        if name not in self._homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{self.__name__}.{self._homes[name]}")
        value = vars(self)[name] = (
            getattr(home, name, home) if name == self._homes[name] else getattr(home, name)
        )
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `dispatch` would otherwise put it in the function's place.
        if not (name in self._homes and value is sys.modules.get(f"{self.__name__}.{name}")):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self._homes})

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray and joblib send a function's modules by name, but know only plain modules.
        return importlib.import_module, (self.__name__,)

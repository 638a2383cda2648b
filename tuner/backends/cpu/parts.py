"""Takes generated LLVM text apart into its functions. Nothing is inlined, so the machine code of
the parts is that of the whole."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

_NAME = re.compile(r"@([\w.]+)")


class Functions(NamedTuple):
    """By name. `declarations` covers the `definitions` too. Each module that calls one of the
    internal `helpers` has a copy of its own."""

    definitions: Mapping[str, str]
    declarations: Mapping[str, str]
    helpers: Mapping[str, str]

    def reached_from(self, symbol: str) -> list[str]:
        """It, and the functions that it calls or hands to the pool."""
        found = [symbol]
        for name in found:
            named = dict.fromkeys(_NAME.findall(self.definitions[name]))
            found += [x for x in named if x in self.definitions and x not in found]
        return found


def functions_of(source: str) -> Functions:
    texts = re.findall(r"(?ms)^define .*?^}$\n?", source)
    helpers = [text for text in texts if text.startswith("define internal ")]
    definitions = [text for text in texts if text not in helpers]
    heads = [f"declare {text[7 : text.index(' {')]}".replace("hidden ", "") for text in definitions]
    heads += re.findall(r"(?m)^(?:declare |@).*", source)
    return Functions(*({_first_name(x): x for x in each} for each in (definitions, heads, helpers)))


def module_of(functions: Functions, names: Collection[str]) -> str:
    """It defines these, and declares what they name."""
    texts, seen = [functions.definitions[name] for name in names], set(names)
    declared = []
    for text in texts:
        for name in (x for x in _NAME.findall(text) if x not in seen):
            seen.add(name)
            if name in functions.helpers:
                texts.append(functions.helpers[name])
            elif name in functions.declarations:
                declared.append(functions.declarations[name])
    return "\n".join([*texts, *declared])


def _first_name(text: str) -> str:
    return str(_NAME.findall(text.partition("\n")[0])[0])

"""Takes generated LLVM text apart into its functions. Nothing is inlined, so the machine code of
the parts is that of the whole."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

_NAME = re.compile(r"@([\w.]+)")


class Functions(NamedTuple):
    """By name. `declarations` covers the `definitions` too."""

    definitions: Mapping[str, str]
    declarations: Mapping[str, str]

    def reached_from(self, symbol: str) -> list[str]:
        """It, and the functions that it calls or hands to the pool."""
        found = [symbol]
        for name in found:
            named = dict.fromkeys(_NAME.findall(self.definitions[name]))
            found += [x for x in named if x in self.definitions and x not in found]
        return found


def functions_of(source: str) -> Functions:
    definitions = re.findall(r"(?ms)^define .*?^}\n", source)
    heads = [f"declare {text[7 : text.index(' {')]}".replace("hidden ", "") for text in definitions]
    heads += re.findall(r"(?m)^(?:declare |@).*", source)
    return Functions(*({_first_name(x): x for x in each} for each in (definitions, heads)))


def module_of(functions: Functions, names: Collection[str]) -> str:
    """It defines these, and declares what they name."""
    texts = [functions.definitions[name] for name in names]
    named = dict.fromkeys(x for text in texts for x in _NAME.findall(text) if x not in names)
    return "\n".join([*texts, *filter(None, map(functions.declarations.get, named))])


def _first_name(text: str) -> str:
    return str(_NAME.findall(text.partition("\n")[0])[0])

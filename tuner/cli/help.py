"""Lay out `--help` for people: no Python type names, and no sentence cut short."""

from __future__ import annotations

import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

# Typer's contexts, parameters and formatters are Click's classes or its own, by version.
_PLACEHOLDERS = {"int": "N", "integer": "N", "float": "NUMBER"}
_WIDEST_TERM = 24


def use_for(app: typer.Typer) -> None:
    """Apply this layout to every command that `app` has so far."""
    app.info.cls = _Group
    for command in app.registered_commands:
        command.cls = _Command
    for group in app.registered_groups:
        if group.typer_instance:
            use_for(group.typer_instance)


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed = [(name, c.help or "") for name, c in self.commands.items() if not c.hidden]
        with formatter.section("Commands"):
            formatter.write_dl([(name, _first_sentence(text)) for name, text in listed])


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = self._of_kind(ctx, "argument")
        names = (_argument(a) if a.required else f"[{_argument(a)}]" for a in arguments)
        return ["[OPTIONS]", *names]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(_argument(p), p.help or "") for p in self._of_kind(ctx, "argument")]
        options = [_option(p, ctx) for p in self._of_kind(ctx, "option")]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=_WIDEST_TERM)

    def _of_kind(self, ctx: Any, kind: str) -> list[Any]:
        parameters: list[Any] = self.get_params(ctx)
        return [p for p in parameters if p.param_type_name == kind and not p.hidden]


def _first_sentence(text: str) -> str:
    return " ".join(text.partition("\n\n")[0].split()).partition(". ")[0].rstrip(".") + "."


def _argument(parameter: Any) -> str:
    return str(parameter.metavar or parameter.name.upper())


def _option(parameter: Any, ctx: Any) -> tuple[str, str]:
    """Its names with a placeholder, and its description."""
    term = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    sentences = [parameter.help or ""]
    if parameter.is_flag:
        return term, sentences[0]
    # Only Typer's own wording tells an option's type in every version.
    kind = re.sub(r"^(-\S+ )+", "", parameter.get_help_record(ctx)[0]).strip("<>[]")
    placeholder = parameter.metavar or parameter.opts[0].lstrip("-").upper()
    if not parameter.metavar and "|" in kind:
        sentences.append(f"One of: {kind.replace('|', ', ')}.")
    elif not parameter.metavar:
        placeholder = _PLACEHOLDERS.get(kind.lower().partition(" ")[0], placeholder)
    defaults = [f"${parameter.envvar}"] if isinstance(parameter.envvar, str) else []
    if parameter.required:
        sentences.append("Required.")
    elif parameter.default is not None and parameter.show_default:
        defaults.append(str(parameter.default))
    if defaults:
        sentences.append(f"Default: {', else '.join(defaults)}.")
    return f"{term} {placeholder}", " ".join(sentences).strip()

"""Fetch rows whose values have their columns' types, which SQLite does not see to."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import sqlalchemy as sa

# Damage to these costs only their record, when it is replayed.
_PARSED_LATER = ("trace", "decisions", "definition")


def typed_rows(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    values: Mapping[str, Any] | None = None,
) -> Sequence[Any]:
    """Raises TypeError, which `Database` reports as damage."""
    rows = connection.execute(query, values).all()
    for kinds in {tuple(map(type, row)) for row in rows}:
        for column, kind in zip(query.selected_columns, kinds, strict=True):
            if isinstance(column, sa.Column) and not _may_hold(column, kind):
                raise TypeError(f"{column} holds a value of the wrong type ({kind.__name__})")
    return rows


@functools.cache
def _may_hold(column: sa.Column[Any], kind: type) -> bool:
    if column.name in _PARSED_LATER:
        return True
    if kind is NoneType:
        return bool(column.nullable)
    plain = isinstance(column.type, sa.String | sa.Float | sa.Integer)
    return not plain or kind is column.type.python_type

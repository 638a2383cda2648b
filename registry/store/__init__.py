"""Where records are kept: plain SQL tables in SQLite or PostgreSQL."""

from registry.store.record import (
    Check as Check,
    DamagedRecordWarning,
    Record as Record,
    Relative as Relative,
    Trial as Trial,
)
from registry.store.registry import Registry as Registry
from registry.store.schema import upgrade

__all__ = ["DamagedRecordWarning", "upgrade"]

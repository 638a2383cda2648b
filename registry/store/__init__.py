"""Where records are kept: plain SQL tables in SQLite or PostgreSQL."""

from registry.store.record import DamagedRecordWarning, Record, Relative, Run, Trial
from registry.store.registry import Registry
from registry.store.schema import upgrade

__all__ = ["DamagedRecordWarning", "Record", "Registry", "Relative", "Run", "Trial", "upgrade"]

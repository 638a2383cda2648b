"""Where records are kept: plain SQL tables in SQLite or PostgreSQL.

Names are imported on first use, since a model that is built without a registry needs only a plan.
"""

from typing import TYPE_CHECKING

from registry import lazy

if TYPE_CHECKING:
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

_VALUES = ("Check", "DamagedRecordWarning", "Record", "Relative", "Trial")
lazy.export(
    __name__, dict.fromkeys(_VALUES, "record") | {"Registry": "registry", "upgrade": "schema"}
)

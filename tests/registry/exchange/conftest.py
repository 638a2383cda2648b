from tests.registry.store.support import db, location

__all__ = ["db", "location"]

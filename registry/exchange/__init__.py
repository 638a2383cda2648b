"""Records in and out: tunebook's own exports, other registries, and TVM's logs and database."""

from registry.exchange.exporting import export_records
from registry.exchange.importer import ImportReport as ImportReport
from registry.exchange.importing import import_records
from registry.exchange.tvm_adapter import tvm_database

__all__ = ["export_records", "import_records", "tvm_database"]

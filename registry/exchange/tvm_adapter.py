"""Let TVM's MetaSchedule tune into a registry and compile from it."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from registry.errors import RegistryError
from registry.exchange import foreign, meta_schedule
from registry.exchange.meta_schedule import DIALECT
from registry.store import DamagedRecordWarning, Record, Registry
from registry.store.record import StoredWorkload, compact_json


def tvm_database(db: Registry, target: Any) -> Any:
    """A MetaSchedule `Database` over `db`, for `tune_tir`, `compile_tir` and their like.

    TVM never says which target its search is for, so the database is bound to `target`. A query
    that does name a target is answered for that one. Reading never writes.
    """
    try:
        import tvm
        from tvm.ir.utils import derived_object
        from tvm.s_tir.meta_schedule.database import PyDatabase
    except ImportError:
        raise RegistryError("the TVM adapter needs TVM: pip install 'tunebook[tvm]'") from None
    bound = tvm.target.Target(target)
    modules = _Modules(db)

    @derived_object
    class TunebookDatabase(PyDatabase):  # type: ignore[misc]
        def has_workload(self, mod: Any) -> bool:
            return modules.find(mod) is not None

        def commit_workload(self, mod: Any) -> Any:
            return modules.intern(mod).workload

        def commit_tuning_record(self, record: Any) -> None:
            modules.commit(record, bound)

        def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
            return modules.top(workload.mod, bound, int(top_k))

        def query_tuning_record(self, mod: Any, target: Any, workload_name: Any = None) -> Any:
            return next(iter(modules.top(mod, target, 1)), None)

        def get_all_tuning_records(self) -> list[Any]:
            return modules.every_record(bound)

        def __len__(self) -> int:
            return sum(1 for _ in _on(bound, db.find(dialect=DIALECT)))

    return TunebookDatabase()


@dataclasses.dataclass
class _Module:
    """One of TVM's workloads, and its stored forms: equal modules can serialise differently."""

    workload: Any
    stored: list[StoredWorkload] = dataclasses.field(default_factory=list)


class _Modules:
    """Matches TVM's modules to stored workloads by structure, as TVM's own databases do."""

    def __init__(self, db: Registry) -> None:
        self._db = db
        self._by_structure: dict[int, list[_Module]] = defaultdict(list)
        self._by_hash: dict[str, _Module | None] = {}

    def find(self, mod: Any) -> _Module | None:
        self._refresh()
        return self._lookup(mod)

    def intern(self, mod: Any) -> _Module:
        """Kept in memory until it has a record, because TVM also calls this when it only reads."""
        self._refresh()
        return self._intern(mod)

    def commit(self, record: Any, bound: Any) -> None:
        module = self._intern(record.workload.mod)
        if not module.stored:
            value = _plain(module.workload.as_json())
            module.stored.append(meta_schedule.read_workload(value, compact_json(value)))
            self._by_hash[module.stored[0].hash] = module
        value = _plain(record.as_json())
        value[2] = value[2] or _plain(bound.export())
        workload, row = meta_schedule.read_record(module.stored[0], value, compact_json(value))
        self._db.merge([workload], records=[row])

    def top(self, mod: Any, target: Any, count: int) -> list[Any]:
        module = self.find(mod)
        if module is None or count < 1:
            return []
        # Ask for more while records that TVM cannot read leave the answer short.
        limit = count
        while True:
            found: list[Record] = []
            for stored in module.stored:
                found += _on(target, self._db.find(top=limit, workload=stored.hash))
            found.sort(key=lambda record: record.score or 0)
            decoded = self._decoded(found[:limit])
            if len(decoded) >= count or len(found) < limit:
                return decoded[:count]
            limit *= 2

    def every_record(self, target: Any) -> list[Any]:
        records = list(_on(target, self._db.find(dialect=DIALECT)))
        self._refresh()
        return self._decoded(records)

    def _lookup(self, mod: Any) -> _Module | None:
        import tvm_ffi

        candidates = self._by_structure[tvm_ffi.structural_hash(mod)]
        return next((m for m in candidates if tvm_ffi.structural_equal(m.workload.mod, mod)), None)

    def _intern(self, mod: Any) -> _Module:
        import tvm_ffi
        from tvm.s_tir.meta_schedule.database import Workload

        module = self._lookup(mod)
        if module is None:
            module = _Module(Workload(mod))
            self._by_structure[tvm_ffi.structural_hash(mod)].append(module)
        return module

    def _refresh(self) -> None:
        """Take in the workloads stored since the last call, by any process."""
        from tvm.s_tir.meta_schedule.database import Workload

        for stored in self._db.definitions(dialect=DIALECT, known=self._by_hash):
            digest = stored.hash
            try:
                module = self._intern(Workload.from_json(json.loads(stored.definition)).mod)
            except Exception as error:  # TVM raises many types for another version's module.
                _warn(f"workload {digest}", error)
                self._by_hash[digest] = None
            else:
                module.stored.append(stored)
                self._by_hash[digest] = module

    def _decoded(self, records: Iterable[Record]) -> list[Any]:
        from tvm.s_tir.meta_schedule.database import TuningRecord

        decoded = []
        for record in records:
            module = self._by_hash.get(record.workload_hash)
            if module is None:
                continue
            try:
                decoded.append(
                    TuningRecord.from_json(json.loads(record.trace_json), module.workload)
                )
            except Exception as error:
                _warn(f"record {record.id}", error)
        return decoded


def _warn(what: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    warnings.warn(f"skipping {what}, which TVM cannot read: {cause}", DamagedRecordWarning, 2)


def _on(target: Any, records: Iterable[Record]) -> Iterable[Record]:
    name = foreign.target_name(meta_schedule.target_text(_plain(target.export())))
    return (record for record in records if record.target_name == name)


def _plain(value: Any) -> Any:
    """TVM's containers and boxed numbers, as JSON data."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return _plain(value.value)

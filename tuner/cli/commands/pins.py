"""`tunebook pin` and `unpin`: prefer one record, whatever is measured later."""

from __future__ import annotations

from registry.errors import RegistryError
from tuner.cli import options, output, stored_models


def pin(
    reference: options.Reference,
    db: options.Db = options.DEFAULT_DB,
    target: options.AnyTarget = None,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Serve a record ahead of any faster one."""
    with options.changing(db) as registry:
        if stored_models.named(registry, reference, target):
            raise RegistryError(
                f"{reference!r} is a model: give the id of one of its plans, which "
                "`tunebook list --models` shows"
            )
        record = registry.pin(options.one_record(registry, reference, target), note=note)
    text = f"Pinned {record.id[:8]} for {record.workload_name} on {record.target_name}."
    output.result(output.record_json(record), text, json)


def unpin(
    reference: options.Reference,
    db: options.Db = options.DEFAULT_DB,
    target: options.AnyTarget = None,
    note: options.Note = None,
    json: options.Json = False,
) -> None:
    """Remove a record's pin, or a workload's pins."""
    with options.changing(db) as registry:
        if record := options.record_by_id(registry, reference):
            released = registry.unpin(record, note=note)
        else:
            hashes = filter(None, options.workload_hashes(registry, reference, target))
            released = [r for digest in hashes for r in registry.unpin(digest, target, note=note)]
    if json:
        return output.print_json_list(map(output.record_json, released))
    for record in released:
        output.say(f"Unpinned {record.id[:8]} for {record.workload_name} on {record.target_name}.")
    if not released:
        output.say(f"{reference} was not pinned.")

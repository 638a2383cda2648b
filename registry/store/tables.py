"""The tables as queries see them. Only the revisions in `migrations/` create or change them.

`events.py` explains `turn`, and what an event's columns hold for each kind.
"""

from __future__ import annotations

from datetime import UTC, datetime

import sqlalchemy as sa


class UtcTime(sa.TypeDecorator[datetime]):
    """An instant, which SQLite keeps as text in UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


# Byte order on both databases, so that a prefix is a range of the index.
Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")
# SQLite numbers rows by itself only in a column of type INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData()

workloads = sa.Table(
    "workloads",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("dialect", sa.Text, nullable=False),
    sa.Column("hash", Key, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("family_hash", Key),  # The same at every size
    sa.Column("anchor_hash", Key),  # The same wherever the main reduction is alike
    sa.Column("sizes", sa.Text),
    sa.Column("anchor_sizes", sa.Text),
    sa.Column("flops", sa.Double),
    sa.Column("spec", sa.Text),
    sa.Column("definition", sa.Text, nullable=False),  # JSON
    sa.UniqueConstraint("hash", "dialect", name="uq_workloads_hash"),
    sa.Index("ix_workloads_family", "family_hash"),
    sa.Index("ix_workloads_anchor", "anchor_hash"),
)

targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("dialect", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("machine", sa.Text, nullable=False),  # The name without its thread count
    sa.UniqueConstraint("name", "dialect", name="uq_targets_name"),
)

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("workload_id", sa.Integer, sa.ForeignKey("workloads.id"), primary_key=True),
    sa.Column("target_id", sa.Integer, sa.ForeignKey("targets.id"), primary_key=True),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("target_id", sa.Integer, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("compiler", sa.Text, nullable=False),
    sa.Column("seed", sa.Text),
    sa.Column("created", UtcTime, nullable=False),
    *(sa.Column(name, sa.Text) for name in ("user_name", "host", "note", "roofline")),
    sa.Column("turn", sa.BigInteger),
    sa.Index("ix_runs_turn", "turn"),
)

records = sa.Table(
    "records",
    metadata,
    sa.Column("seq", Serial, primary_key=True),  # The order of arrival in this registry
    sa.Column("id", Key, nullable=False),  # The same in every registry
    sa.Column("original_id", Key),  # The first version, if this is a later one
    sa.Column("workload_id", sa.Integer, nullable=False),
    sa.Column("target_id", sa.Integer, nullable=False),
    sa.Column("run_id", Key, sa.ForeignKey("runs.id")),
    sa.Column("compiler", sa.Text),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("retired", sa.Boolean, nullable=False),  # Replaced by another version, or withdrawn
    sa.Column("seconds", sa.Double),
    sa.Column("score", sa.Double),  # Seconds, corrected for drift. Records rank by it.
    sa.Column("created", UtcTime, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("trace", sa.Text, nullable=False),  # JSON: steps, a configuration or a plan
    sa.Column("decisions", sa.Text, nullable=False),  # JSON: what the rules chose
    sa.Column("tolerance", sa.Double),  # With `user_inputs`, how it was checked
    sa.Column("user_inputs", sa.Boolean),  # Null where the check is not known.
    sa.Column("withdrawn", sa.Boolean),  # True if it is reverted or deleted, and else null
    sa.Column("turn", sa.BigInteger),
    sa.Column("source_id", Key),  # The run or commit that stored the first version
    sa.Column("seen", sa.Text),  # The ids of the demotions that this version had seen
    sa.Column("tie", Key, server_default=""),  # Orders equal scores alike in every registry.
    # Of a model's plan. Both repeat what its trace says.
    sa.Column("plan_error", sa.Double),
    sa.Column("calibration_digest", Key),
    sa.ForeignKeyConstraint(["workload_id", "target_id"], ["tasks.workload_id", "tasks.target_id"]),
    sa.UniqueConstraint("id", name="uq_records_id"),
    sa.CheckConstraint(
        "(seconds IS NULL AND score IS NULL) OR (status = 'ok'"
        " AND coalesce(seconds, 0) > 0 AND seconds < 1e9"
        " AND coalesce(score, 0) > 0 AND score < 1e9)",
        name="ck_records_true_times",
    ),
    sa.Index(
        "ix_records_rank", "workload_id", "target_id", "retired", "score", "tie", "created", "seq"
    ),
    sa.Index("ix_records_turn", "turn"),
    sa.Index("ix_records_recent", "target_id", "compiler", "seq"),
    sa.Index(
        "ix_records_original",
        "original_id",
        sqlite_where=sa.text("original_id IS NOT NULL"),
        postgresql_where=sa.text("original_id IS NOT NULL"),
    ),
)

calibrations = sa.Table(
    "calibrations",
    metadata,
    sa.Column("digest", Key, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),  # A line of JSON, then raw arrays
)

pins = sa.Table(
    "pins",
    metadata,
    sa.Column("workload_id", sa.Integer, primary_key=True),
    sa.Column("target_id", sa.Integer, primary_key=True),
    sa.Column("record_id", Key, sa.ForeignKey("records.id"), nullable=False),
    sa.ForeignKeyConstraint(["workload_id", "target_id"], ["tasks.workload_id", "tasks.target_id"]),
    sa.UniqueConstraint("record_id", name="uq_pins_record"),
)

# Pins that have no place in the log's order: see `bare_pins.py`.
# `record_id` is a first version's. It has no foreign key, since the row outlives a pruned record.
pin_changes = sa.Table(
    "pin_changes",
    metadata,
    sa.Column("record_id", Key, primary_key=True),
    sa.Column("created", UtcTime, primary_key=True),
    sa.Column("pinned", sa.Boolean, nullable=False),
    sa.Column("held", sa.Boolean, nullable=False),  # It is known to have been its task's pin.
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("subject", sa.Text, nullable=False),
    sa.Column("created", UtcTime, nullable=False),
    *(sa.Column(name, sa.Text) for name in ("user_name", "host", "note", "detail")),
    sa.Column("turn", sa.BigInteger),
    sa.Column("seen", sa.Text),
    sa.Column("workload_hash", Key),
    sa.Index("ix_events_kind", "kind", "created"),
    sa.Index("ix_events_turn", "turn"),
    sa.Index("ix_events_workload", "workload_hash"),
)

# Apart from `workloads`, since what is only wanted is not stored.
wants = sa.Table(
    "wants",
    metadata,
    sa.Column("workload_hash", Key, primary_key=True),
    sa.Column("target", sa.Text, primary_key=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "definition", "point")),
    sa.Column("footprint", sa.BigInteger, nullable=False),
    sa.Column("weight", sa.Double, nullable=False),  # What was counted before there were counters
)

# Only one process ever adds to a counter, so of two copies the greater is the later.
want_counts = sa.Table(
    "want_counts",
    metadata,
    sa.Column("workload_hash", Key, primary_key=True),
    sa.Column("target", sa.Text, primary_key=True),
    sa.Column("counter", Key, primary_key=True),
    sa.Column("weight", sa.Double, nullable=False),
)

# A tunebook whose newest revision is this one or an earlier one would misread the registry.
breaks = sa.Table("breaks", metadata, sa.Column("after_revision", sa.Text, nullable=False))

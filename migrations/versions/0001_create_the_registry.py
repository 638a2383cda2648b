"""Create the registry's tables and the view of best records."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Time = sa.DateTime(timezone=True)

BEST_RECORDS = """
CREATE VIEW best_records AS
SELECT r.id, w.dialect, w.name AS workload, w.hash AS workload_hash, w.spec, t.name AS target,
       r.seconds, r.score, w.flops / r.seconds / 1e9 AS gflops, r.origin,
       p.record_id IS NOT NULL AS pinned, r.run_id, r.created
FROM tasks k
JOIN workloads w ON w.id = k.workload_id
JOIN targets t ON t.id = k.target_id
LEFT JOIN pins p ON p.workload_id = k.workload_id AND p.target_id = k.target_id
JOIN records r ON r.id = coalesce(p.record_id, (
    SELECT b.id FROM records b
    WHERE b.workload_id = k.workload_id AND b.target_id = k.target_id
      AND b.retired = false AND b.score IS NOT NULL
    ORDER BY b.score, b.seq LIMIT 1))
"""


def _of_a_task() -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["workload_id", "target_id"], ["tasks.workload_id", "tasks.target_id"]
    )


def upgrade() -> None:
    op.create_table(
        "workloads",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("dialect", sa.Text, nullable=False),
        sa.Column("hash", Key, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("family_hash", Key),
        sa.Column("anchor_hash", Key),
        sa.Column("sizes", sa.Text),
        sa.Column("anchor_sizes", sa.Text),
        sa.Column("flops", sa.Double),
        sa.Column("spec", sa.Text),
        sa.Column("definition", sa.Text, nullable=False),
        sa.UniqueConstraint("hash", "dialect", name="uq_workloads_hash"),
    )
    op.create_index("ix_workloads_family", "workloads", ["family_hash"])
    op.create_index("ix_workloads_anchor", "workloads", ["anchor_hash"])
    op.create_table(
        "targets",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("dialect", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("machine", sa.Text, nullable=False),
        sa.UniqueConstraint("name", "dialect", name="uq_targets_name"),
    )
    op.create_table(
        "tasks",
        sa.Column("workload_id", sa.Integer, sa.ForeignKey("workloads.id"), primary_key=True),
        sa.Column("target_id", sa.Integer, sa.ForeignKey("targets.id"), primary_key=True),
    )
    op.create_table(
        "runs",
        sa.Column("id", Key, primary_key=True),
        sa.Column("target_id", sa.Integer, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("compiler", sa.Text, nullable=False),
        sa.Column("seed", sa.Text),
        sa.Column("created", Time, nullable=False),
    )
    op.create_table(
        "records",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("id", Key, nullable=False),
        sa.Column("original_id", Key),
        sa.Column("workload_id", sa.Integer, nullable=False),
        sa.Column("target_id", sa.Integer, nullable=False),
        sa.Column("run_id", Key, sa.ForeignKey("runs.id")),
        sa.Column("compiler", sa.Text),
        sa.Column("origin", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("retired", sa.Boolean, nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("score", sa.Double),
        sa.Column("created", Time, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("trace", sa.Text, nullable=False),
        sa.Column("decisions", sa.Text, nullable=False),
        _of_a_task(),
        sa.UniqueConstraint("id", name="uq_records_id"),
        sa.CheckConstraint(
            "(seconds IS NULL AND score IS NULL) OR (status = 'ok'"
            " AND coalesce(seconds, 0) > 0 AND seconds < 1e9"
            " AND coalesce(score, 0) > 0 AND score < 1e9)",
            name="ck_records_true_times",
        ),
    )
    op.create_index(
        "ix_records_rank", "records", ["workload_id", "target_id", "retired", "score", "seq"]
    )
    op.create_index("ix_records_recent", "records", ["target_id", "compiler", "seq"])
    op.create_index(
        "ix_records_original",
        "records",
        ["original_id"],
        sqlite_where=sa.text("original_id IS NOT NULL"),
        postgresql_where=sa.text("original_id IS NOT NULL"),
    )
    op.create_table(
        "pins",
        sa.Column("workload_id", sa.Integer, primary_key=True),
        sa.Column("target_id", sa.Integer, primary_key=True),
        sa.Column("record_id", Key, sa.ForeignKey("records.id"), nullable=False),
        _of_a_task(),
        sa.UniqueConstraint("record_id", name="uq_pins_record"),
    )
    op.execute(BEST_RECORDS)


def downgrade() -> None:
    op.execute("DROP VIEW best_records")
    for table in ("pins", "records", "runs", "tasks", "targets", "workloads"):
        op.drop_table(table)

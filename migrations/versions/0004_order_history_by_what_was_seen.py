"""Keep what each entry of the history had seen, and each process's own count of wants."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"
adds_only = True

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")
TAKING_TURNS = ("runs", "records", "events")

RANK = ("workload_id", "target_id", "retired", "score")

# What stored a record must outlive its first version, which a prune may remove.
SOURCES = (
    """
    UPDATE records SET source_id = (
        SELECT min(e.id) FROM events e WHERE e.kind = 'commit' AND e.created = records.created)
    WHERE original_id IS NULL AND run_id IS NULL AND origin <> 'imported'
    """,
    """
    UPDATE records SET source_id = (
        SELECT coalesce(f.run_id, f.source_id) FROM records f WHERE f.id = records.original_id)
    WHERE original_id IS NOT NULL
    """,
)
# A record that is served although a deletion has a later time was stored after that deletion.
# With a turn, it is out of that deletion's reach.
AFTER_A_DELETION = """
UPDATE records SET turn = 0 WHERE withdrawn IS NULL AND seq IN (
    SELECT r.seq FROM events e
    JOIN workloads w ON w.hash = e.subject
    JOIN records r ON r.workload_id = w.id AND r.created <= e.created
    WHERE e.kind = 'delete'
      AND NOT EXISTS (SELECT 1 FROM events u WHERE u.kind = 'revert' AND u.subject = e.id))
"""
PINNED = (
    "SELECT coalesce(r.original_id, r.id) AS id FROM pins p JOIN records r ON r.id = p.record_id"
)
HELD = (
    f"""
    INSERT INTO pin_changes (record_id, created, pinned)
    SELECT DISTINCT id, {{long_ago}}, true FROM ({PINNED}) pinned
    WHERE id NOT IN (SELECT record_id FROM pin_changes)
    """,
    f"""
    UPDATE pin_changes SET held = (pinned AND record_id IN ({PINNED}) AND created = (
        SELECT max(c.created) FROM pin_changes c WHERE c.record_id = pin_changes.record_id))
    """,
)
# Whoever may use the pins may use the new table in the same way.
GRANTS = """
DO $$
DECLARE given record;
BEGIN
    FOR given IN SELECT (aclexplode(relacl)).* FROM pg_class WHERE oid = 'pins'::regclass LOOP
        EXECUTE 'GRANT ' || given.privilege_type || ' ON want_counts TO '
            || CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END;
    END LOOP;
END $$
"""


def _break_ties_by(*columns: str) -> None:
    op.drop_index("ix_records_rank", "records")
    op.create_index("ix_records_rank", "records", [*RANK, *columns])
    second = op.get_context().script.get_revision("0002").module
    order = ", ".join(f"b.{name}" for name in columns)
    second._replace_view(second.BEST_RECORDS.replace("b.seq", order))


def upgrade() -> None:
    on_server = op.get_context().dialect.name == "postgresql"
    for table in TAKING_TURNS:
        op.add_column(table, sa.Column("turn", sa.BigInteger))
        op.create_index(f"ix_{table}_turn", table, ["turn"])
    op.add_column("records", sa.Column("source_id", Key))
    op.add_column("records", sa.Column("seen", sa.Text))
    op.add_column("records", sa.Column("tie", Key, server_default=""))
    op.add_column("events", sa.Column("seen", sa.Text))
    op.add_column("events", sa.Column("workload_hash", Key))
    op.create_index("ix_events_workload", "events", ["workload_hash"])
    op.add_column("pin_changes", sa.Column("held", sa.Boolean))
    long_ago = "timestamptz '1970-01-01 00:00+00'" if on_server else "'1970-01-01 00:00:00.000000'"
    for statement in (*SOURCES, AFTER_A_DELETION, *HELD):
        op.execute(statement.format(long_ago=long_ago))
    # A column that needs a value stops older writers, whose entries would not say what they had
    # seen. Older readers go on.
    pin_changes = sa.Table(
        "pin_changes",
        sa.MetaData(),
        sa.Column("record_id", Key, primary_key=True),
        sa.Column("created", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("pinned", sa.Boolean, nullable=False),
        sa.Column("held", sa.Boolean),
    )
    with op.batch_alter_table("pin_changes", copy_from=pin_changes) as changed:
        changed.alter_column("held", nullable=False)
    op.create_table(
        "want_counts",
        sa.Column("workload_hash", Key, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("counter", Key, primary_key=True),
        sa.Column("weight", sa.Double, nullable=False),
    )
    _break_ties_by("tie", "created", "seq")
    if on_server:
        op.execute(GRANTS)


def downgrade() -> None:
    _break_ties_by("seq")
    op.drop_table("want_counts")
    op.drop_column("pin_changes", "held")
    op.drop_index("ix_events_workload", "events")
    op.drop_column("events", "workload_hash")
    op.drop_column("events", "seen")
    op.drop_column("records", "tie")
    op.drop_column("records", "seen")
    op.drop_column("records", "source_id")
    for table in TAKING_TURNS:
        op.drop_index(f"ix_{table}_turn", table)
        op.drop_column(table, "turn")

"""Keep how each record was checked and when it was pinned, and show pins as dispatch sees them."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
adds_only = True

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")

# A CPU's name is its machine, then " -threads=" and a number.
BEST_RECORDS = """
WITH counted AS (
    SELECT id, dialect, machine,
           CAST(nullif(substr(name, length(machine) + 11), '') AS INTEGER) AS threads
    FROM targets
), applying AS (
    SELECT p.workload_id, t.id AS target_id, p.record_id, row_number() OVER (
        PARTITION BY p.workload_id, t.id ORDER BY abs(o.threads - t.threads), o.threads) AS place
    FROM pins p
    JOIN counted o ON o.id = p.target_id
    JOIN counted t ON t.machine = o.machine AND t.dialect = o.dialect
)
SELECT r.id, w.dialect, w.name AS workload, w.hash AS workload_hash, w.spec, t.name AS target,
       r.seconds, r.score, w.flops / r.seconds / 1e9 AS gflops, r.origin,
       p.record_id IS NOT NULL AS pinned, r.run_id, r.created
FROM tasks k
JOIN workloads w ON w.id = k.workload_id
JOIN targets t ON t.id = k.target_id
LEFT JOIN applying p ON p.workload_id = k.workload_id AND p.target_id = k.target_id AND p.place = 1
JOIN records r ON r.id = coalesce(p.record_id, (
    SELECT b.id FROM records b
    WHERE b.workload_id = k.workload_id AND b.target_id = k.target_id
      AND b.retired = false AND b.score IS NOT NULL
    ORDER BY b.score, b.seq LIMIT 1))
"""
# Whoever may use the pins may use the new tables in the same way.
GRANTS = """
DO $$
DECLARE given record;
BEGIN
    FOR given IN SELECT (aclexplode(relacl)).* FROM pg_class WHERE oid = 'pins'::regclass LOOP
        EXECUTE 'GRANT ' || given.privilege_type || ' ON pin_changes, breaks TO '
            || CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END;
    END LOOP;
END $$
"""


def _replace_view(query: str) -> None:
    if op.get_context().dialect.name == "postgresql":  # This keeps its grants and its dependants.
        op.execute(f"CREATE OR REPLACE VIEW best_records AS {query}")
    else:
        op.execute("DROP VIEW IF EXISTS best_records")
        op.execute(f"CREATE VIEW best_records AS {query}")


def upgrade() -> None:
    op.add_column("records", sa.Column("tolerance", sa.Double))
    op.add_column("records", sa.Column("user_inputs", sa.Boolean))
    op.create_table(
        "pin_changes",
        sa.Column("record_id", Key, primary_key=True),
        sa.Column("created", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("pinned", sa.Boolean, nullable=False),
    )
    op.create_table("breaks", sa.Column("after_revision", sa.Text, nullable=False))
    _replace_view(BEST_RECORDS)
    if op.get_context().dialect.name == "postgresql":
        op.execute(GRANTS)


def downgrade() -> None:
    first = op.get_context().script.get_revision(down_revision).module
    _replace_view(first.BEST_RECORDS.partition("best_records AS")[2])
    op.drop_table("breaks")
    op.drop_table("pin_changes")
    op.drop_column("records", "user_inputs")
    op.drop_column("records", "tolerance")

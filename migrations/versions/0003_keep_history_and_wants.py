"""Keep who changed what, tags and reverts, each run's roofline, and what production lacked."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"
adds_only = True

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")
OF_A_RUN = ("user_name", "host", "note", "roofline")

# Whoever may use the pins may use the new tables in the same way.
GRANTS = """
DO $$
DECLARE given record;
BEGIN
    FOR given IN SELECT (aclexplode(relacl)).* FROM pg_class WHERE oid = 'pins'::regclass LOOP
        EXECUTE 'GRANT ' || given.privilege_type || ' ON events, wants TO '
            || CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END;
    END LOOP;
END $$
"""


def upgrade() -> None:
    for name in OF_A_RUN:
        op.add_column("runs", sa.Column(name, sa.Text))
    op.add_column("records", sa.Column("withdrawn", sa.Boolean))
    op.create_table(
        "events",
        sa.Column("id", Key, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Column("user_name", sa.Text),
        sa.Column("host", sa.Text),
        sa.Column("note", sa.Text),
        sa.Column("detail", sa.Text),
    )
    op.create_index("ix_events_kind", "events", ["kind", "created"])
    op.create_table(
        "wants",
        sa.Column("workload_hash", Key, primary_key=True),
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("definition", sa.Text, nullable=False),
        sa.Column("point", sa.Text, nullable=False),
        sa.Column("footprint", sa.BigInteger, nullable=False),
        sa.Column("weight", sa.Double, nullable=False),
    )
    if op.get_context().dialect.name == "postgresql":
        op.execute(GRANTS)


def downgrade() -> None:
    op.drop_table("wants")
    op.drop_table("events")
    op.drop_column("records", "withdrawn")
    for name in OF_A_RUN:
        op.drop_column("runs", name)

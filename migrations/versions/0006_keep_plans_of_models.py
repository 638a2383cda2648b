"""Keep the plans of models, which are records of the dialect `model`, and their calibrations."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"
# To an older tunebook, a plan is a record of another tuner.
adds_only = True

Key = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")


def _earlier(number: str):
    return op.get_context().script.get_revision(number).module


def _show_as_best(condition: str) -> None:
    query = _earlier("0002").BEST_RECORDS.replace("b.seq", "b.tie, b.created, b.seq")
    _earlier("0002")._replace_view(query + condition)


def upgrade() -> None:
    op.create_table(
        "calibrations",
        sa.Column("digest", Key, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.add_column("records", sa.Column("plan_error", sa.Double))
    op.add_column("records", sa.Column("calibration_digest", Key))
    # A model has no one best plan: that depends on the error that is allowed.
    _show_as_best("WHERE w.dialect <> 'model'")
    if op.get_context().dialect.name == "postgresql":
        op.execute(_earlier("0004").GRANTS.replace("want_counts", "calibrations"))


def downgrade() -> None:
    _show_as_best("")
    op.drop_column("records", "calibration_digest")
    op.drop_column("records", "plan_error")
    op.drop_table("calibrations")

"""Keep how each record was checked."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("records", sa.Column("tolerance", sa.Double))
    op.add_column("records", sa.Column("user_inputs", sa.Boolean))


def downgrade() -> None:
    op.drop_column("records", "user_inputs")
    op.drop_column("records", "tolerance")

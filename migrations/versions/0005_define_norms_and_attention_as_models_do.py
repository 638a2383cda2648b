"""Move the records of layer norm, RMS norm and attention to the definitions that models use."""

from alembic import context, op

from registry.store.rehash import carry_outdated

revision = "0005"
down_revision = "0004"
# No table changes, and an older tunebook can read every row.
adds_only = True


def upgrade() -> None:
    if not context.is_offline_mode() and carry_outdated(op.get_bind()):
        # A deletion of one of two merged workloads must not reach the other's records.
        op.execute(op.get_context().script.get_revision("0004").module.AFTER_A_DELETION)


def downgrade() -> None:
    """The records stay with their new workloads."""

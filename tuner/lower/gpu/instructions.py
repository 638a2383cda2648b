"""The statements that only a GPU has. To other passes they are a store and an empty branch."""

from __future__ import annotations

from registry.workload.scalar.expr import TRUE, Expr, Load, Op, op
from tuner.lower.ir import If, Store


class Call(Store):
    """`value` is an instruction and its arguments. It takes `target` and each read by address."""

    @property
    def name(self) -> str:
        assert isinstance(self.value, Op)
        return self.value.op


class Sync(If):
    """`condition` is an instruction that orders others, which every thread must reach."""

    @property
    def name(self) -> str:
        assert isinstance(self.condition, Op)
        return self.condition.op


def call(name: str, target: Load, *args: Expr) -> Call:
    return Call(target, op(name, *(args or (TRUE,))))


def sync(name: str) -> Sync:
    return Sync(op(name, TRUE), ())


BARRIER = sync("barrier")  # No thread goes on until all have come.

"""Updates: a tensor with some of its elements changed, at places that may come from data.

Such a stage has the reducer `update`. Its reduction axes are its only loops, and its body is one of
`UPDATES` on the element of the old tensor, the new value, and the condition.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from registry.errors import WorkloadError
from registry.workload.scalar.dtypes import is_half, promote
from registry.workload.scalar.expr import UPDATES, Expr, Load, Op, loads, op
from registry.workload.scalar.index import Extent, Var
from registry.workload.scalar.value import Operand, Value, as_value, convert
from registry.workload.tensor import Tensor, check_stage, make_stage, split_off
from registry.workload.validate import check_size, valid_name

Place: TypeAlias = "Operand | tuple[Operand, ...]"
Change: TypeAlias = "tuple[Place, Operand] | tuple[Place, Operand, Operand]"


class Update(NamedTuple):
    """Wherever `when` holds, `target` is set to `value`, or combined with it as `how` says."""

    how: str
    target: Load
    value: Expr
    when: Expr

    @staticmethod
    def of(body: Expr | None) -> Update:
        assert isinstance(body, Op) and isinstance(body.args[0], Load)
        return Update(UPDATES[body.op], body.args[0], *body.args[1:])

    @property
    def base(self) -> Tensor:
        source: Tensor = self.target.source
        return source

    @property
    def reads_base(self) -> bool:
        """Whether it needs the old elements for more than to combine them with the new."""
        reads = loads(*self.target.indices, self.value, self.when)
        return any(read.source is self.base for read in reads)


def define_update(
    base: Tensor,
    shape: Sequence[Extent],
    function: Callable[..., Change],
    how: str,
    name: str,
    axis_names: Sequence[str] | None = None,
) -> Tensor:
    valid_name(name, "a stage")
    if not isinstance(base, Tensor):
        raise WorkloadError(f"stage '{name}' updates a tensor, not {type(base).__name__}")
    names = axis_names or [f"i{position}" for position in range(len(shape))]
    axes = tuple(Var(*pair, "reduce") for pair in zip(names, shape, strict=True))
    change = function(*(Value(axis.index, weak=True) for axis in axes))
    if not isinstance(change, tuple) or len(change) not in (2, 3):
        raise WorkloadError(
            f"the function of stage '{name}' must give (place, value) or (place, value, condition)"
        )
    value, when = as_value(change[1]), as_value(change[2] if len(change) == 3 else True)
    if not value.weak and promote(value.dtype, base.dtype) != base.dtype:
        raise WorkloadError(f"stage '{name}' cannot put {value.dtype} into '{base!r}'; te.cast it")
    body = op(f"{how}_at", base[change[0]].expr, convert(value, base.dtype), when.expr)
    check_size(body, name)
    return update_stage(name, axes, split_off(name, body))


def update_stage(name: str, axes: tuple[Var, ...], body: Expr) -> Tensor:
    """Checked, whether it comes from Python or from JSON."""
    match body:
        case Op(kind, (Load() as target, value, when)) if kind in UPDATES:
            if {target.dtype, value.dtype} != {body.dtype} or when.dtype != "bool":
                raise WorkloadError(
                    f"stage '{name}' needs a value of {target.dtype} and a condition, "
                    f"not {value.dtype} and {when.dtype}"
                )
            if is_half(body.dtype) and UPDATES[kind] in ("add", "mul"):
                raise WorkloadError(
                    f"stage '{name}' would round to {body.dtype} after every term; update float32"
                )
            return check_stage(make_stage(name, (), body, "update", axes))
    raise WorkloadError(f"stage '{name}' must update by one of: {', '.join(UPDATES.values())}")


def updated_input(result: Tensor, stages: Sequence[Tensor]) -> Tensor | None:
    """The input that `result` is made of by updates alone, if nothing else reads that."""
    while result.reducer == "update":
        update = Update.of(result.body)
        if update.base.body is None:
            readers = [stage for stage in stages if update.base in stage.producers]
            return update.base if readers == [result] and not update.reads_base else None
        result = update.base
    return None

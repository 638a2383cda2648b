"""Split a loop that is read through a quotient or a remainder, so that its parts move evenly."""

from __future__ import annotations

from registry.analysis.view import fixed_depth, offsets
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Loop, Stage
from registry.workload.scalar.index import Atom


@Traits(kind="cpu")
def split_groups(stage: Stage, choose: Chooser) -> None:
    """for o in 64: .. X[o // 16]  ->  for g in 4, o in 16: .. X[g]

    A grouped convolution is then a batch of matrix products, and upsampling needs no gather.
    """
    found = _divided(stage)
    if found and choose.whether("split_groups", True):
        while found:
            stage.split(*found)
            found = _divided(stage)


def _divided(stage: Stage) -> tuple[Loop, int] | None:
    """A free loop and the largest number that it is divided by, if there is one."""
    variables = stage.steps.plan.nest(stage.handle).loops
    atoms = [t for offset in offsets(stage) for t in offset.terms if isinstance(t, Atom)]
    for loop in stage.loops[fixed_depth(stage) :] if atoms else ():
        var = variables[loop.handle]
        divisors = [
            divisor
            for atom in atoms
            if atom.op in ("div", "mod") and atom.args[0].terms == {var: 1}
            if atom.args[1].is_const and (divisor := atom.args[1].const) > 1
            if not atom.args[0].const % divisor
        ]
        if divisors and isinstance(var.extent, int) and max(divisors) < var.extent:
            return loop, max(divisors)
    return None

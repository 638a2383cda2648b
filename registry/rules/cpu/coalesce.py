"""Join neighbouring loops that walk memory as one, so that short rows fill whole vectors."""

from __future__ import annotations

import itertools

from registry.analysis.operations import operations_in
from registry.analysis.view import body, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.workload.scalar.index import Index


@Traits(kind="cpu")
def coalesce(stage: Stage, choose: Chooser) -> None:
    """for y in 14, x in 14: .. A[y * 14 + x]  ->  for y_x in 196: .. A[y_x]"""
    plan, definition = stage.steps.plan, stage.definition
    if len(stage.loops) < 2:
        return
    seen, nest = view(stage), plan.nest(stage.handle)
    # An axis that is tested or used as a value would have to be divided out again.
    values = [body(stage), *([definition.epilogue] if definition.epilogue else [])]
    used = [a for value in values for node in operations_in(value) for a in node.args]
    tested = [i.substitute(nest.axes) for i in set(used) if isinstance(i, Index)]
    apart = frozenset().union(*(i.vars for i in (*tested, *nest.guards, *nest.term_guards)))

    runs: list[list[int]] = []
    wide = [n for n in seen.marked(None) if seen.extents[n] > 1]
    for outer, inner in itertools.pairwise(wide):
        pair = seen.loops[outer], seen.loops[inner]
        reduces = pair[0].kind == "reduce"
        strides = [a.strides for a in (*seen.reads, *(() if reduces else seen.write_back))]
        even = all(
            (s := x[inner]) is not None and x[outer] == s * seen.extents[inner] for x in strides
        )
        if (
            even
            and pair[0].kind == pair[1].kind
            and apart.isdisjoint(nest.loops[x.handle] for x in pair)
        ):
            if runs and runs[-1][-1] == outer:
                runs[-1].append(inner)
            else:
                runs.append([outer, inner])
    for run in runs:
        stage.fuse(*seen.loops[run[0] : run[-1] + 1])

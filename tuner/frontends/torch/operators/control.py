"""`torch.cond` and `torch.while_loop`, whose graphs become regions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.graph import If, Loop, Region
from tuner.graph.operators.elementwise import GreaterOrEqual


def _cond(site: Site, pred: Any, then: fx.Node, otherwise: fx.Node, operands: Any) -> list[str]:
    if isinstance(like(pred), torch.Tensor):
        condition = site.tensor(pred, "bool")
    else:
        slack = site.sizes([site.values.slack(pred)])
        condition = site.emit(GreaterOrEqual(), slack, site.sizes([0]))
    regions = [site.values.region(site.node, x, operands) for x in (then, otherwise)]
    captured = dict.fromkeys(name for region in regions for name in region.captured)
    return _measured(
        site, site.emit_several(len(regions[0].outputs), If(*regions), condition, *captured)
    )


def _while_loop(site: Site, test: fx.Node, body: fx.Node, carried: Any, others: Any) -> list[str]:
    """The test comes before the loop, and again at the end of each turn."""
    require(all(isinstance(like(x), torch.Tensor) for x in carried), "carrying a number")
    values = site.values
    first = values.region(site.node, test, [*carried, *others])
    for node in first.nodes:
        site.emit_all(node.outputs, node.operator, *node.inputs)
    inputs = [f"{site.prefix}\0carried.{n}" for n in range(2 + len(carried))]
    turn = values.region(site.node, body, [*inputs[2:], *others])
    again = values.region(site.node, test, [*turn.outputs, *others])
    whole = Region({}, (*turn.nodes, *again.nodes), (*again.outputs, *turn.outputs), tuple(inputs))
    operands = "", *first.outputs, *map(site.tensor, carried), *whole.captured
    return _measured(site, site.emit_several(len(carried), Loop(whole), *operands))


def _measured(site: Site, names: Sequence[str]) -> list[str]:
    return [site.measured(name, x) for name, x in zip(names, like(site.node), strict=True)]


# By the functions themselves, which take their arguments in order.
OPERATORS: dict[Any, Translator] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}

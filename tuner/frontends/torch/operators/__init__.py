"""ATen's operators by name, each as a function that adds the nodes which stand for it.

A translator takes every argument of its operator, but for those listed here as saying nothing new.
A form of the operator with any other argument stays with PyTorch. Those that a graph operator has
as they are need no translator: its class names them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torch import fx

from tuner.frontends.torch.operators import (
    control,
    movement,
    pointwise,
    products,
    recurrent,
    reductions,
    scatters,
    selection,
    windows,
)
from tuner.frontends.torch.site import Site, Translator, arguments, like, operator_name, require
from tuner.graph.operators.base import IN_ATEN, Operator

OPERATORS: dict[str, Translator] = {
    **movement.OPERATORS,
    **pointwise.OPERATORS,
    **products.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **scatters.OPERATORS,
    **selection.OPERATORS,
    **windows.OPERATORS,
}

_ATTENTION = {f"_scaled_dot_product_{x}_attention" for x in ("cudnn", "efficient", "flash")}
_NEW = {"arange", "empty", "empty_permuted", "empty_strided", "full", "full_like", "scalar_tensor"}
_REDUCTIONS = {"_safe_softmax", "cumprod", "cumsum", "linalg_vector_norm", "mean", "sum"}
_MEASURING = ("masked_select", "nonzero")
# Each argument that no translator takes, with the operators that have it.
_UNREAD = {
    # The result's shape, type, device and strides, which the graph records, say all that these do.
    "device": {*_NEW, "_to_copy"},
    "dim": {"squeeze", "unsqueeze"},
    "dtype": {*_NEW, *_REDUCTIONS, "_to_copy", "prims.convert_element_type"},
    "half_to_float": {"_log_softmax", "_softmax"},
    "layout": {*_NEW, "_to_copy"},
    "memory_format": {"_to_copy", "clone", "empty", "full_like"},
    "output_size": {"_adaptive_avg_pool2d", *(x for x in OPERATORS if x.startswith("upsample"))},
    "physical_layout": {"empty_permuted"},
    "pooled_height": {"torchvision.roi_align"},
    "pooled_width": {"torchvision.roi_align"},
    "size": {*_NEW, "_unsafe_view", "as_strided", "expand", "view"},
    "stride": {"as_strided", "empty_strided"},
    "x": {"copy", "full_like"},
    # These matter only to training,
    "compute_log_sumexp": _ATTENTION,
    "momentum": {"_native_batch_norm_legit", "_native_batch_norm_legit_no_training"},
    "padding_idx": {"embedding"},
    "scale_grad_by_freq": {"embedding"},
    "sparse": {"embedding"},
    "sparse_grad": {"gather"},
    # and these to no value that we give.
    "implicit": {"expand"},
    "non_blocking": {"_to_copy", "copy"},
    "pin_memory": {*_NEW, "_to_copy"},
    "return_debug_mask": _ATTENTION,
    "sorted": {"topk"},
    "stable": {"sort"},
}


def may_measure(node: fx.Node) -> bool:
    """Whether its translator can tell sizes of its results that come from data."""
    is_masked = operator_name(node) == "index" and any(
        like(x).element_size() == 1 for x in node.all_input_nodes[1:]
    )
    return is_masked or node.target in control.OPERATORS or operator_name(node) in _MEASURING


def translator_for(node: fx.Node) -> tuple[Translator, dict[str, Any]]:
    """With the arguments that it takes after the site."""
    if regions := control.OPERATORS.get(node.target):
        return lambda site: regions(site, *node.args), {}
    require((name := operator_name(node)) in OPERATORS or name in IN_ATEN, "this operator")
    given = arguments(node)
    taken = taken_by(name, given)
    require(taken is not None, "this form of the operator")
    translator = OPERATORS.get(name) or functools.partial(_as_it_is, IN_ATEN[name])
    return translator, {argument: given[argument] for argument in taken or ()}


def taken_by(name: str, names: Iterable[str]) -> list[str] | None:
    """Those of these arguments that the operator's translator reads, or None if it cannot."""
    taken = [argument for argument in names if name not in _UNREAD.get(argument, ())]
    if name not in OPERATORS:
        operands = set(taken) - {each.name for each in IN_ATEN[name].settings()}
        return taken if len(operands) <= (IN_ATEN[name].most_operands() or 2) else None
    try:
        inspect.signature(OPERATORS[name]).bind(None, **dict.fromkeys(taken))
    except TypeError:
        return None
    return taken


def _as_it_is(kind: type[Operator], site: Site, /, **given: Any) -> str:
    """An argument is the setting of its name, or else the next operand."""
    settings = {x.name: site.number(given.pop(x.name)) for x in kind.settings() if x.name in given}
    return site.emit(kind(**settings), *map(site.typed, given.values()))

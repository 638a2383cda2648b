"""Spells out a graph of Dynamo's, so that two with the same text are traced to the same result."""

from __future__ import annotations

import enum
import json
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as aot_config
from torch.fx.experimental import _config as shape_config

from tuner.graph.operators.base import IN_ATEN
from tuner.runtime import cache

_TORCH = str(Path(torch.__file__).parent)
_LIBRARIES = ("aten", "prims")  # What any other operator does is up to code that we cannot see.
_REGIONS = ("cond", "map_impl", "scan", "while_loop")
_MODULES = ("_operator", "builtins", "math", "torch")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (bool, int, float, complex, str, bytes, types.NoneType, types.EllipsisType, enum.Enum)
_SETTINGS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class NoKeyError(Exception):
    """The graph depends on something that no text stands for, such as a user's function."""


def graph_key(module: fx.GraphModule, inputs: Sequence[Any], *options: object) -> str | None:
    """Its name in the cache, which covers all that tracing it depends on but the sizes' values.
    None if it can have none."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    is_usual = all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu for x in tensors)
    if (
        _has_users_operators()
        or not is_usual
        or any(x.layout is not torch.strided for x in tensors)
    ):
        return None
    try:
        text = _graph(module)
    except NoKeyError:
        return None
    first: dict[int, int] = {}
    sharing = [first.setdefault(x.untyped_storage()._cdata, n) for n, x in enumerate(tensors)]
    kinds = [type(x).__name__ for x in inputs]
    facts = text, sharing, kinds, weights_of(module), _known_of_sizes(), _settings()
    return cache.key("PyTorch's graph", *facts, repr(options))


def weights_of(module: fx.GraphModule) -> list[int]:
    """The positions of the arguments that are parameters, or tensors of a module. A cache that was
    marked as having a static address is neither."""
    found = []
    for n, node in enumerate(module.graph.find_nodes(op="placeholder")):
        is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        source = getattr(node, "_dynamo_source", None)
        is_modules = source is not None and source.guard_source.is_unspecialized_nn_module()
        if is_static and (is_modules or isinstance(example(node), torch.nn.Parameter)):
            found.append(n)
    return found


def example(node: fx.Node) -> Any:
    """A tensor without data, or a symbolic number, as Dynamo saw it."""
    return node.meta.get("example_value")


def shape_env() -> Any:
    """What the compilation under way knows of sizes."""
    mode: Any = torch._guards.TracingContext.get().fake_mode
    return mode.shape_env


def spelled(nodes: Iterable[fx.Node], operands: Sequence[fx.Node]) -> list[str]:
    """A line for each node. Values go by number, from the `operands` on."""
    numbers = {node: n for n, node in enumerate(operands)}
    lines = []
    for node in nodes:
        given = _operand((node.args, node.kwargs), numbers)
        lines.append(f"{node.op} {_target(node)} {given}")
        numbers[node] = len(numbers)
    return lines


def kind_of(value: Any) -> str:
    """All that tracing sees of an operand."""
    if isinstance(value, _NUMBERS):
        return f"{type(value).__name__} {value.node.expr}"
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return _operand(value, {})
    flags = value.requires_grad, value.is_neg(), value.is_conj(), value.is_inference()
    layout = tuple(value.shape), value.stride(), value.storage_offset()
    return f"{value.dtype} {value.device} {layout} {flags}"


def _has_users_operators() -> bool:
    """In the place of ATen's. Those of ours that a function makes say that they are of `types`."""
    modules = (kind.__module__ for name, kind in IN_ATEN.items() if "." not in name)
    return any(name.partition(".")[0] not in ("tuner", "types") for name in modules)


def _graph(module: fx.GraphModule) -> list[str]:
    given = module.graph.find_nodes(op="placeholder")
    if any(example(node) is None for node in given):
        raise NoKeyError
    nodes = (node for node in module.graph.nodes if node.op != "placeholder")
    return [*(kind_of(example(node)) for node in given), *spelled(nodes, given)]


def _target(node: fx.Node) -> str:
    target: Any = node.target
    if node.op in ("call_method", "output"):
        return str(target)
    if node.op == "get_attr":
        if isinstance(held := getattr(node.graph.owning_module, target, None), fx.GraphModule):
            return json.dumps(_graph(held))
    elif isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if str(target).partition(".")[0] in _LIBRARIES:
            return str(target)
    elif isinstance(target, torch._ops.HigherOrderOperator):
        if target.__name__ in _REGIONS:
            return str(target.__name__)
    elif getattr(target, "__objclass__", None) is torch._C.TensorBase:
        return f"Tensor.{target.__name__}"
    elif _is_pytorchs(target):
        return f"{target.__module__}.{target.__name__}"
    raise NoKeyError


def _is_pytorchs(function: Any) -> bool:
    """Or Python's. Dynamo's own functions look users' objects up in tables."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if module.partition(".")[0] not in _MODULES or module.startswith("torch._dynamo"):
        return False
    if isinstance(function, types.FunctionType):
        is_named = getattr(sys.modules.get(module), name, None) is function
        return is_named and function.__code__.co_filename.startswith(_TORCH)
    return isinstance(function, types.BuiltinFunctionType)


def _operand(x: Any, numbers: Mapping[fx.Node, int]) -> str:
    if isinstance(x, fx.Node):
        return f"%{numbers[x]}"
    if isinstance(x, (*_LITERALS, *_SETTINGS)):
        return repr(x)
    if isinstance(x, slice):
        return f"slice{_operand((x.start, x.stop, x.step), numbers)}"
    if isinstance(x, dict):
        return f"dict{_operand(tuple(x.items()), numbers)}"
    if isinstance(x, tuple | list):
        items = ", ".join(_operand(each, numbers) for each in x)
        return f"({items})" if isinstance(x, tuple) else f"[{items}]"
    raise NoKeyError


def _known_of_sizes() -> list[list[str]]:
    """Tracing relies on these without a guard of its own."""
    known = shape_env()
    return [
        [str(guard.expr) for guard in known.guards],
        sorted(f"{symbol} = {size}" for symbol, size in known.replacements.items()),
        sorted(f"{symbol} in {span}" for symbol, span in known.var_to_range.items()),
        sorted(str(x.expr) for each in known.deferred_runtime_asserts.values() for x in each),
        sorted(TensorifyState.force_specializations),
    ]


def _settings() -> list[object]:
    """Those of PyTorch that choose how an operator is taken apart."""
    backends: Any = torch.backends
    rules = ((op, getattr(how, "__module__", "")) for op, how in decomposition_table.items())
    return [
        (str(torch.__version__), torch.version.git_version),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.is_autocast_enabled("cpu"), str(torch.get_autocast_dtype("cpu"))),
        (str(torch.get_default_dtype()), str(torch.get_default_device())),
        (torch.are_deterministic_algorithms_enabled(), torch._C._get_mkldnn_enabled()),
        (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        repr([each.save_config_portable() for each in (aot_config, shape_config)]),
        sorted(f"{op} {module}" for op, module in rules if not module.startswith("torch.")),
    ]

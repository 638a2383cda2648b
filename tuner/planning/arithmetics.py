"""The arithmetics that are worth trying on a machine."""

from __future__ import annotations

from collections.abc import Mapping

from registry.target import Target
from registry.target.instructions import available, tensor_cores
from tuner.graph.model import Model
from tuner.graph.passes.precision import BYTES

CALIBRATED = (*BYTES, "int4")  # These gain from statistics of the channels.
# With fewer operations for each byte of weights, a model waits for memory.
_LEAST_INTENSITY = 8


def worth_trying(model: Model, target: Target, sizes: Mapping[str, int]) -> list[str]:
    """Those that it has instructions for, from the most accurate."""
    fields = {each.fields[0] for each in available(target)}
    found = [
        x for x in ("int16", "bfloat16") if x in fields or (x != "int16" and tensor_cores(target))
    ]
    found += [bytes_on(target)] * bool(fields & {"int8", "uint8"})
    workloads = (
        (x.weight, x.workload) for x in model.tasks if sizes.keys() >= set(x.workload.dims)
    )
    flops = sum(n * x.bind(**{name: sizes[name] for name in x.dims}).flops for n, x in workloads)
    return found + ["int4"] * (flops < _LEAST_INTENSITY * model.footprint)


def bytes_on(target: Target) -> str:
    """Weights keep to seven bits where the only dot product of bytes would saturate on eight."""
    dots = [each for each in available(target) if each.terms == 4]
    return "int8x7" if dots and all(each.most for each in dots) else "int8"

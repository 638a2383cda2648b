"""A dynamic workload at sizes that stand for others, which is how it is tuned."""

from __future__ import annotations

from collections.abc import Mapping

from registry.workload.workload import Workload


class SampledWorkload(Workload):
    """It equals `general.bind(**point)`, and has the same records. But what is timed for it is the
    code of `general`, since that is what will run."""

    def __init__(self, general: Workload, point: Mapping[str, int]) -> None:
        self.general, self.point = general, {name: point[name] for name in general.dims}
        bound = general.bind(**self.point)
        super().__init__(bound.inputs, bound.outputs, bound.name, spec=bound.spec)


def definition(workload: Workload) -> tuple[str, dict[str, int]]:
    """As JSON, and the sizes to give it, for `defined` in another process."""
    if isinstance(workload, SampledWorkload):
        return workload.general.to_json(), workload.point
    return workload.to_json(), {}


def defined(text: str, point: Mapping[str, int]) -> Workload:
    workload = Workload.from_json(text)
    return SampledWorkload(workload, point) if point else workload

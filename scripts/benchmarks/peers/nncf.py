"""OpenVINO on a model that NNCF has quantised. That is installed without its telemetry."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scripts.benchmarks.cache import cached
from scripts.benchmarks.harness import Feeds


def quantized(
    source: Path,
    samples: Sequence[Feeds],
    is_transformer: bool,
    budget: float | None,
    error: Callable[[int, Any], float],
) -> Path:
    """With a `budget`, layers go back to floats until the `error` of each sample's result is within
    it. The function takes the sample's number."""

    def validate(compiled: Any, numbers: Any) -> tuple[float, list[float]]:
        scores = [1 - error(n, compiled(samples[n])[0]) for n in numbers]
        return min(scores), scores

    def write(path: Path) -> None:
        nncf, openvino = map(importlib.import_module, ("nncf", "openvino"))
        nncf.set_log_level(logging.ERROR)
        model, data = (
            openvino.Core().read_model(source),
            nncf.Dataset(range(len(samples)), samples.__getitem__),
        )
        options = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
        if budget is None:
            model = nncf.quantize(model, data, subset_size=len(samples), **options)
        else:
            few = nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=1)
            model = nncf.quantize_with_accuracy_control(
                *(model, data, data, validate),
                max_drop=budget,
                subset_size=len(samples),
                advanced_accuracy_restorer_parameters=few,
                **options,
            )
        openvino.save_model(model, path.with_suffix(".xml"), compress_to_fp16=False)

    return cached(f"{source.stem}-nncf-{budget}", write).with_suffix(".xml")

"""ONNX's operators, each as a function from a call to its results."""

from tuner.frontends.onnx.node import Converter
from tuner.frontends.onnx.operators import (
    attention,
    fused,
    grouped_attention,
    indexing,
    movement,
    pointwise,
    products,
    quantized,
    reductions,
    windows,
)

OPERATORS: dict[str, Converter] = {
    **attention.OPERATORS,
    **fused.OPERATORS,
    **grouped_attention.OPERATORS,
    **indexing.OPERATORS,
    **movement.OPERATORS,
    **pointwise.OPERATORS,
    **products.OPERATORS,
    **quantized.OPERATORS,
    **reductions.OPERATORS,
    **windows.OPERATORS,
}

_REFUSED = {
    "a model is a fixed sequence of kernels, so recurrent layers are": "GRU LSTM RNN",
    "a model is a fixed sequence of kernels, so loops are": "Loop Scan",
    "a result whose shape depends on data is": "Compress NonMaxSuppression NonZero Unique",
}


def refusal(op: str) -> str:
    """Why an operator is not in `OPERATORS`."""
    found = (cause for cause, names in _REFUSED.items() if op in names.split())
    return f"{next(found, 'this operator is')} not supported"

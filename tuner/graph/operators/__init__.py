"""ONNX's operators, each as a function from a call to its results."""

from tuner.graph.node import Converter
from tuner.graph.operators import (
    attention,
    indexing,
    movement,
    pointwise,
    products,
    reductions,
    windows,
)

OPERATORS: dict[str, Converter] = {
    **attention.OPERATORS,
    **indexing.OPERATORS,
    **movement.OPERATORS,
    **pointwise.OPERATORS,
    **products.OPERATORS,
    **reductions.OPERATORS,
    **windows.OPERATORS,
}

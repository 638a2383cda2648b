"""ATen's operators by name, each as a function that adds the nodes which stand for it."""

from tuner.frontends.torch.operators import movement, pointwise, products, reductions, windows
from tuner.frontends.torch.site import Translator

OPERATORS: dict[str, Translator] = {
    **movement.OPERATORS,
    **pointwise.OPERATORS,
    **products.OPERATORS,
    **reductions.OPERATORS,
    **windows.OPERATORS,
}

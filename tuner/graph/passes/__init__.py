"""A pass is a function from a graph to a graph. `order.py` lists them."""

"""Scalar expressions: their types, indices and ranges, and what can be proved of them."""

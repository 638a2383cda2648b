"""Compiled kernels: building them, binding their constants and calling them."""

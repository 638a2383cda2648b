"""Arithmetic in 8 bits or fewer: quantising, and products of quantised operands."""

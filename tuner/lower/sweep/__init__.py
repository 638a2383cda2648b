"""Attention in one pass: one nest, in `softmax`, and the placements of its loops on a CPU."""

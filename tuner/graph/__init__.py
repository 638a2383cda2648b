"""A model as tensors and stages, whatever it came from: layouts, fusion, and running it."""

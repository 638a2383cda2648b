"""Whole models: ONNX import, layouts, fusion into workloads, and running them."""

"""PyTorch's graphs, put in the operators that the ONNX front end converts."""

"""PyTorch's graphs, put in the operators that the ONNX front end converts."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("this needs PyTorch: pip install 'tunebook[torch]'", name="torch")

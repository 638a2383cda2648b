"""The CUDA back end: CUDA C from loop IR, NVRTC, and a runtime on pycuda."""

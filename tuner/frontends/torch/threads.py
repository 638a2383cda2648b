"""Runs kernels on PyTorch's threads, since two pools would fight for the cores."""

import torch

from tuner.runtime import pool


def share_threads() -> None:
    pool.share_threads_with(torch._C.__file__)

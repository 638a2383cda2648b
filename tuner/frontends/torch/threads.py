"""Runs kernels on PyTorch's threads, since two pools would fight for the cores."""

import torch

from tuner.runtime import pool


def share_threads() -> None:
    pool.share_threads_with(torch._C.__file__)


def follow_thread_count() -> None:
    """OpenMP keeps a count for each thread, which PyTorch sets only once that thread asks."""
    torch.get_num_threads()

"""Lowering for GPUs: the same loop IR, as the program of one thread of each launch."""

from tuner.lower.gpu.driver import Launch, Routine, lower_for_gpu

__all__ = ["Launch", "Routine", "lower_for_gpu"]

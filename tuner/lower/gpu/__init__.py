"""Lowering for GPUs: the same loop IR, as the program of one thread of each launch."""

from tuner.lower.gpu.driver import (
    Launch as Launch,
    Routine as Routine,
    lower_for_gpu as lower_for_gpu,
)

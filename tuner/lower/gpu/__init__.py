"""Lowering for GPUs: the same loop IR, as the program of one thread of each launch."""

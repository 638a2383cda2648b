"""Turns schedules into kernels, and finds good ones."""

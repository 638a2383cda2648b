"""Checks and times candidates in worker processes, against a reference result."""

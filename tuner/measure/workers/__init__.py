"""The processes on this machine that compile, check and time candidates."""

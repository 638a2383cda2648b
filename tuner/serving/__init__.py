"""Runs a built model: calls, sessions and saved files. It imports no compiler."""

"""The graph's operators: a class for each, with its definition in `te`."""

"""From a graph and its schedules to a program, and that to a file and back."""

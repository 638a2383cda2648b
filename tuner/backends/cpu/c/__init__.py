"""A compiled model as a shared library for C. `runtime` has the C that goes into each."""

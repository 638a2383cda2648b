"""Users' own kernels: a function with a space of configurations, on the same registry."""

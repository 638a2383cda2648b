"""What the search learns from: features, the cost model, and related workloads."""

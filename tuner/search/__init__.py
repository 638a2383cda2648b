"""Finds fast schedules: features, the cost model, evolution, and the budget across tasks."""

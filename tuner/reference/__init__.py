"""The right answers: an interpreter in float64, sample data, and comparison."""

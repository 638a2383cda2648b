"""One HTML page that says what a registry holds, and what tuning bought."""

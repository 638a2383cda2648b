"""A model as it is deployed: compiled, planned, run, kept in a session, saved and loaded."""

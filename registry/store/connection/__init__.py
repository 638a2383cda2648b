"""Reaching a database: its address, its driver, and work that is retried."""

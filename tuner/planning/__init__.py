"""The search for how a whole model runs."""

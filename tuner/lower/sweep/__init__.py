"""The nests of attention in one pass: for many queries, and for a few."""

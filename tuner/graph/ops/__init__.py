"""Operators as stages of a graph. Front ends share them, so equal layers get equal hashes."""

"""Each package here turns one format's operators into a graph."""

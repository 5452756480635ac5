"""Facts about a graph that several layers need."""

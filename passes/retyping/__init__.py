"""Moves computations to other element types, where that is proved to keep their results."""

"""Compares two models segment by segment, each on the values that the original has there."""

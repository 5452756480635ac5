"""Ranks, batches and the order of elements."""

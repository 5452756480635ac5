"""Runs two models on the same inputs, and says whether they agree."""

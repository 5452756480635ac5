"""Passes that decide something for a whole graph at once."""

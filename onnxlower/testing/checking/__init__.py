"""Checks one rule by machine: on drawn instances of its pattern, and on sweeps of every value."""

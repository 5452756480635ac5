"""Rules that take an op apart into others. The legaliser tries them on ops that a target refuses."""

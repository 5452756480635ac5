"""Rules, in a file for each family of operators. The legaliser tries them on ops that a target refuses."""

"""How far a right result may be from the original's."""

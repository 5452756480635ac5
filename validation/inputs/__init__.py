"""The feeds of a validation: the user's own, and drawn ones."""

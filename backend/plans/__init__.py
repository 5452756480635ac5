"""A model in a form that a backend can execute, whole or in pieces."""

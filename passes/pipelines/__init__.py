"""Passes: the built-in ones, their order, and the ways to compose and name them."""

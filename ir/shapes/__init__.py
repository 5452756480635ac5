"""Dimensions, and the small integer tensors that hold them."""

"""Tensors, and the clients that hold them and run compiled code."""

"""Compiles a tile kernel, which describes one instance, to IR for units."""

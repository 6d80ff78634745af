"""Tiles and partitions as values, and the functions of `cubepy.tile`."""

"""Small matrices that the units of a plane hold and multiply together, on tensor cores if any."""

from cubepy.lang.matrices import fill, load, mma, store

__all__ = ["fill", "load", "mma", "store"]

"""Small matrices that the units of a plane hold and multiply together, on tensor cores if any."""

from cubepy.lang.matrices import fill, from_units, load, mma, store

__all__ = ["fill", "from_units", "load", "mma", "store"]

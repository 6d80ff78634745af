"""The optimiser for plain kernels: which thread runs each unit, and how its data reach it."""

"""The step of `examples/material_points.py`, beside the same in Warp, Taichi and CUDA C.

Each peer has a `Simulation(start, constants, device)` with `step()`, `wait()` and `particles()`.
"""

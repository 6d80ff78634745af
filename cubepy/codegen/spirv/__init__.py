"""The back end for Vulkan: SPIR-V, limited to what naga, wgpu's shader translator, gets right.

The emitter is one class, built up by inheritance: `writer`, then `memory`, `planes` and `emitter`.
It fills a `module`. docs/drivers.md lists the faults of naga and of the drivers that it avoids.
"""

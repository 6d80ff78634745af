"""The back end for Vulkan: SPIR-V. For wgpu it keeps to what its translator, naga, gets right.

The emitter is one class, built up by inheritance: `writer`, then `memory`, `planes`, `addressing`,
`matrices` and `emitter`. It fills a `module`.
docs/drivers.md lists the faults of naga and of the drivers that it avoids.
"""

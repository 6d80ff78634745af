"""The `wgpu` client, for any GPU that wgpu can drive, through Vulkan, Metal or Direct3D.

`adapters` finds the GPUs, `native` encodes and submits commands, and `client` joins the rest.
"""

"""Holds tensors on devices, and runs compiled programs on them in the right order.

It compiles nothing, and knows a kernel only as a `Program`. From the bottom up:

- `memory`, `queues` and `waiting`: allocations, the order of work, and its faults and output;
- `tensor`, `streams`, `graphs`, `operations` and `transaction`: the classes that users see;
- `interop`: other libraries' arrays;
- `client`, which joins all these, on top of the few methods that `backend` leaves to each device;
- `buffers` and `batching`: what the clients of Vulkan and wgpu share;
- `cpu`, `cuda`, `vulkan`, `wgpu` and `debug`: one client each, which `devices` finds and opens.

`pyproject.toml` has the exact order of their imports.
"""

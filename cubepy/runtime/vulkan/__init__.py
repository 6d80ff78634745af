"""The `vulkan` client, which calls the system's Vulkan loader with nothing in between.

`api` and `loader` are the binding. `adapters` finds the GPUs, `heaps` divides their memory, and
`device` records and submits commands. `pipelines` loads programs, and `client` joins the rest.
"""

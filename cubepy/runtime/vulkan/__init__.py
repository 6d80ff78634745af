"""The `vulkan` client, which calls the system's Vulkan loader with nothing in between.

`api` and `loader` are the binding. `adapters` finds the GPUs, `heaps` divides their memory, and
`device` records and submits commands. `pipelines` loads programs, `matrices` learns how the tensor
cores hold a matrix, and `client` joins the rest.
"""

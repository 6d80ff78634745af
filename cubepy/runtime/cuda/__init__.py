"""The `cuda` client, for NVIDIA GPUs. It needs the driver, and no toolkit.

`driver` loads and calls the driver, `functions` launches PTX, and `client` joins the rest.
"""
